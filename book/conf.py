"""Sphinx's settings. Neither the build nor the pages may need anything from a network."""

project = html_title = "collab"
extensions = ["myst_nb", "book.mathml"]

nb_execution_mode = "off"  # book.runs has done it
nb_merge_streams = True
nb_ipywidgets_js: dict[str, object] = {}  # would come from a CDN
myst_enable_extensions = ["dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 3

html_theme = "furo"
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["book.css"]
html_copy_source = html_show_copyright = html_use_index = False
