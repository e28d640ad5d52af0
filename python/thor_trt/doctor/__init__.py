"""`thor-trt doctor`: what this machine has, and the fix for whatever is wrong."""
