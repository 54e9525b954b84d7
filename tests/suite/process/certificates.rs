//! Proxmox's certificates, over real TLS.

use super::site::Site;
use crate::support::programs::Run;

#[test]
fn a_renewed_certificate_is_named_and_either_hint_restores_trust() {
    let site = Site::of(1);
    let expired = format!("fingerprints: [{}]", ["AB"; 32].join(":"));
    site.change("kedge.yaml", "ca: proxmox-ca.pem", &expired);
    let ran = site.kedge("plan").run();
    let shown = &site.sim().proxmox_fingerprints()[0];
    let cause = format!("has the fingerprint {shown}, which is not in `fingerprints`");
    assert!(
        ran.code == Some(1) && ran.stderr.contains(&cause) && ran.stderr.contains("renewed"),
        "{ran:?}"
    );
    assert_eq!(site.sim().stats().proxmox.reads, 0);

    for fix in [&format!("fingerprints: [{shown}]"), "ca: proxmox-ca.pem"] {
        site.change("kedge.yaml", &expired, fix);
        assert_eq!(site.kedge("plan").run().code, Some(2), "{fix}");
        site.change("kedge.yaml", fix, &expired);
    }
}
