import pyro_pac2m

project = "pyro-pac2m"
release = pyro_pac2m.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 2
exclude_patterns = ["_build"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
html_theme = "sphinx_rtd_theme"
html_show_copyright = False
