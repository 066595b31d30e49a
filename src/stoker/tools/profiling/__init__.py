"""`stoker profile`: the real loader on the user's data, with the settings that might make it faster."""
