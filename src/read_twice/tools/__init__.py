"""Call formats, grammars, the catalogue of tools, and `Toolbox`."""
