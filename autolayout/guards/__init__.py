"""The guard on Python state: is all that a traced call read still as it was?"""
