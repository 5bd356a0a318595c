-- Sound.
return {}
