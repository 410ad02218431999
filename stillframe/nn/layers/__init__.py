"""The standard layers. `stillframe.nn` has their public names."""
