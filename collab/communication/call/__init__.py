"""One call: its buffers (`plans`), its life (`life`), and what drives it (`progress`)."""
