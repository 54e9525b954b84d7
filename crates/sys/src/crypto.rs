//! The cryptography under every TLS connection.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

#[expect(
    deprecated,
    reason = "the post-quantum alternative is a second large C library to build, beside rcgen's ring"
)]
pub fn provider() -> Arc<CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    // A client starts with the first, and P-384 would be the largest single cost of `plan`.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    Arc::new(CryptoProvider {
        kx_groups,
        ..default_provider()
    })
}

/// For the simulator. Talos's, Kubernetes's and Proxmox's servers all take a client's X25519 share,
/// whereas rustls would ask for P-384 in a second round trip.
pub fn provider_with_x25519_only() -> Arc<CryptoProvider> {
    let mut provider = Arc::unwrap_or_clone(provider());
    provider.kx_groups.truncate(1);
    Arc::new(provider)
}
