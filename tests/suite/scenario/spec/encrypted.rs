//! What comes from an encrypted file stays out of plans, previews and errors.

use kedge::report::Report;
use kedge_sim::Pve;

use crate::scenario::Lab;
use crate::scenario::hosts::{SITE, bare};
use crate::scenario::lab::CLUSTER;

#[tokio::test(start_paused = true)]
async fn the_settings_of_a_vm_in_an_encrypted_file_are_hidden_also_once_git_has_forgotten_them() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    lab.share("vms: {box: {image: IMAGE, storage: ceph, user: marker1, options: {smbios1: serial=marker2}}}");
    let plain = lab.files[SITE].clone();
    lab.seal(SITE, &plain);
    let mut reports = vec![lab.plan().await];
    let mut lab = lab.build().await;
    let base = lab.load().unwrap();
    for is_encrypted in [true, false] {
        if is_encrypted {
            lab.seal(SITE, &plain.replace("marker", "marker9"))
        } else {
            lab.write(SITE, &plain.replace("marker", "open"))
        }
        reports.extend([
            lab.plan().await,
            Report::of_all(&kedge_plan::preview(&base, &lab.load().unwrap())),
        ]);
    }
    for shown in reports.iter().map(|report| format!("{report:#?}")) {
        assert!(
            shown.contains("ciuser") && shown.contains("smbios1") && !shown.contains("marker"),
            "{shown}"
        );
    }
}

#[tokio::test]
async fn errors_do_not_quote_a_patch_inside_an_encrypted_file() {
    let mut lab = Lab::with_nodes(Default::default(), 1);
    let plain = lab.files[CLUSTER].clone();
    for entry in [
        r#""machine: {token: MARKER}""#,
        r#""machine:\n  MARKER: 1\n  MARKER: 2\n""#,
        r#""machine:\n  MARKER: 1\n""#,
        r#""machine:\n  token: ${kedge:secret:MARKER}\n""#,
    ] {
        lab.seal(CLUSTER, &plain.replace("talos/resolver.yaml", entry));
        let said = lab.load().unwrap_err().to_string();
        assert!(
            said.starts_with("clusters/demo.yaml:") && !said.contains("MARKER"),
            "{entry}: {said}"
        );
    }
}

#[tokio::test]
async fn a_ready_made_config_is_hidden_and_its_own_installer_is_warned_of() {
    let mut lab = Lab::with_nodes(Default::default(), 1);
    let generated = lab.load().unwrap().nodes().next().unwrap().config.clone();
    lab.change(
        CLUSTER,
        "vmid: 5001011",
        "vmid: 5001011, config: secrets/whole.sops.yaml",
    );
    let own = generated.installer_image().unwrap();
    for (installer, warnings) in [
        (&*own, 0),
        ("ghcr.io/siderolabs/installer:v1.9.0", 0),
        ("own.example/a:v1", 1),
    ] {
        lab.seal(
            "secrets/whole.sops.yaml",
            &crate::support::configs::text(&generated.with_installer_image(installer)),
        );
        let desired = lab.load().unwrap();
        let about_it = desired
            .warnings
            .iter()
            .filter(|warning| warning.message.contains("installer image"));
        assert_eq!(about_it.count(), warnings, "{installer}");
        assert!(
            !desired
                .nodes()
                .next()
                .unwrap()
                .config
                .redacted()
                .contains("cluster.local")
        );
    }
}
