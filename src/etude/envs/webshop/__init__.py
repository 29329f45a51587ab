"""The WebShop benchmark (Yao and others, 2022). See docs/built-in.md."""
