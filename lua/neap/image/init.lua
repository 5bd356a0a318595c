-- Pictures.
return {}
