"""Reading scans."""
