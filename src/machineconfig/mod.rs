//! Talos PKI and machine configs: generate, patch, check, compare and redact. No I/O.
