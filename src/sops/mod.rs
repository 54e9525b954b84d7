//! The SOPS file format, on age. No I/O.
