"""An engine replica, its cost model and load reports, and the connection on which it returns tokens."""
