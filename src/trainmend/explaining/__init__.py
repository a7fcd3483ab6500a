"""From a crash log to its case: `logs` reads, `scan` searches, and `diagnosis` decides."""
