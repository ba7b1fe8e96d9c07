"""The daily serving metrics, and the alerts that say what needs attention."""
