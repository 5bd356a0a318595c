-- The fields of ONNX's messages that neap reads, by their numbers in onnx.proto.
return require("neap.onnx.protobuf").schema {
  Model = "1:ir_version:int64 7:graph:Graph 8:opset_import:Opset* 14:metadata_props:Pair*"
    .. " 25:functions:Function*",
  Opset = "1:domain:string 2:version:int64",
  Pair = "1:key:string 2:value:string",
  Function = "1:name:string 4:input:string* 5:output:string* 7:node:Node* 9:opset_import:Opset*"
    .. " 10:domain:string 11:attribute_proto:Attribute* 13:overload:string",
  Graph = "1:node:Node* 5:initializer:Tensor* 11:input:Value* 12:output:Value*"
    .. " 15:sparse_initializer:bytes*",
  Node = "1:input:string* 2:output:string* 3:name:string 4:op_type:string 5:attribute:Attribute*"
    .. " 7:domain:string 8:overload:string",
  Attribute = "1:name:string 2:f:float 3:i:int64 4:s:string 5:t:Tensor 6:g:Graph 7:floats:float*"
    .. " 8:ints:int64* 9:strings:string* 20:type:int32 21:ref_attr_name:string",
  Tensor = "1:dims:int64* 2:data_type:int32 3:segment:bytes 4:float_data:float* 5:int32_data:int32*"
    .. " 7:int64_data:int64* 8:name:string 9:raw_data:bytes 10:double_data:double*"
    .. " 13:external_data:Pair* 14:data_location:int32",
  Value = "1:name:string 2:type:Type",
  Type = "1:tensor_type:TensorType 4:sequence_type:Holder 5:map_type:bytes"
    .. " 8:sparse_tensor_type:bytes 9:optional_type:Holder",
  TensorType = "1:elem_type:int32 2:shape:Shape",
  Holder = "1:elem_type:Type",
  Shape = "1:dim:Dimension*",
  Dimension = "1:dim_value:int64 2:dim_param:string",
}
