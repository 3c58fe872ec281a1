"""Files of token ids: a module for each format, and `recognise`, which tells them apart."""
