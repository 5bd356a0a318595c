-- ONNX models.
return {}
