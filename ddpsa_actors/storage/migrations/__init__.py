"""All that is known of folders that earlier releases wrote. Other code sees only today's formats."""
