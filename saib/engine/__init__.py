"""The one compiled loop, its step schedules and its seeds. It knows no particular rule."""
