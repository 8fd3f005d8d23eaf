"""RULER's tasks (Hsieh et al., 2024): their published rows, and rows generated here."""
