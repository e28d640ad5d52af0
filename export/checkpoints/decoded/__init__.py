"""Matrices in number formats that the kernels lack, which export decodes to floats."""
