"""The programs that generate pages of the manual."""
