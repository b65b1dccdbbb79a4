"""Labels in files of their own, which name their recordings but do not say where those lie."""
