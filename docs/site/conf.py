"""Sphinx settings. The source folder is the checkout, and notebooks are shown as stored."""

project = "saib"
root_doc = "docs/index"
include_patterns = ["README.md", "docs/*.md", "docs/*.rst", "notebooks/**.ipynb"]
exclude_patterns = ["**/.ipynb_checkpoints"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx-mathjax-offline"]

nb_execution_mode = "off"
myst_enable_extensions = ["dollarmath", "amsmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_custom_sections = [("Attributes", "params_style")]

html_theme_options = {"page_width": "1240px", "sidebar_width": "270px", "font_size": "16px"}
html_static_path = ["custom.css"]
html_extra_path = ["index.html"]
html_show_copyright = False
