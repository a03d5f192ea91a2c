"""What travels between processes: messages, payloads and framing. No I/O."""
