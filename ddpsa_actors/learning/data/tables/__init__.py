"""Tables, through pandas: CSV, Excel, Parquet and DataFrames. Imported only when there is one to read."""
