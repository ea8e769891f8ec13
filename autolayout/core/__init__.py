"""What every other part needs: layouts, a call's arguments, and ways to look into modules and objects."""
