"""What commands show: tables, text and pages."""
