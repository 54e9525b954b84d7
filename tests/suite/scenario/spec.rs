//! The site's files as people write them, and the mistakes that they make.

use secrecy::ExposeSecret;

use super::Lab;
use super::lab::CLUSTER;

#[tokio::test]
async fn each_mistake_names_its_place_and_its_cause() {
    let (frozen, mut said) = (Lab::empty().freezer()(), String::new());
    for (path, old, new) in [
        ("kedge.yaml", "format: 1", "format: 2"),
        ("kedge.yaml", "site: home", "site: My Home"),
        ("kedge.yaml", "https://127.1.0.1:8006", "http://127.1.0.1:8006"),
        ("kedge.yaml", "{secret: proxmox.token}", "root@pam!kedge=in-the-clear"),
        ("kedge.yaml", "proxmox.token}", "proxmox.tokn}"),
        ("kedge.yaml", "proxmox.token}", "proxmox.token, file: secrets/none.sops.yaml}"),
        (CLUSTER, "proxmox: lab", "proxmox: labs"),
        (CLUSTER, "{file: talos/version}", "{file: ../version}"),
        (CLUSTER, "contract: v1.14", "contract: v1.15"),
        (CLUSTER, "talos/resolver.yaml", "talos/resolve.yaml"),
        (CLUSTER, "1.36.5", "1.30.1"),
        (CLUSTER, ", vip: 127.1.1.10", ""),
        (CLUSTER, "cores:", "croes:"),
        (CLUSTER, "cores: 2", "cores: 0"),
        (CLUSTER, "cores: 2", "cores: 2\n  cores: 4"),
        (CLUSTER, "  cores: 2", "\tcores: 2"),
        (CLUSTER, "cores: 2", "tags: [kedge-hold]"),
        (CLUSTER, "x86-64-v3", "kvm64"),
        (CLUSTER, "memory: 8192", "memory: 8"),
        (CLUSTER, "ha: true", "components: [cilium]"),
        (CLUSTER, "mode: enforce", "grace: 10"),
        (CLUSTER, "mode: enforce", "window: {start: '0 2 * * 6', duration: 0s}"),
        (CLUSTER, "mode: enforce", "window: {start: '0 0 2 * * 6', duration: 1h}"),
        (CLUSTER, "mode: enforce", "window: {start: '0 2 * * 6', duration: 1h, timezone: Paris}"),
        (CLUSTER, "ip: 127.1.1.22", "ip: 127.1.1.21"),
        (CLUSTER, "ip: 127.1.1.22", "ip: 127.1.2.22"),
        (CLUSTER, "vmid: 5001022", "vmid: 5001021"),
        (CLUSTER, "role: worker, host: pve4", "role: node, host: pve4"),
        (CLUSTER, "vmid: 5001022", "vmid: 5001022, config: talos/foreign.yaml"),
    ] {
        let mut lab = frozen.thaw();
        if new.contains("foreign") {
            let other = Lab::empty().load().unwrap();
            lab.write("talos/foreign.yaml", other.nodes().last().unwrap().config.text().expose_secret());
        }
        lab.change(path, old, new);
        said += &format!("{new:?}\n    {}\n", lab.load().expect_err(new));
    }
    insta::assert_snapshot!(said);
}

#[tokio::test]
async fn files_as_editors_save_them_give_the_same_configs() {
    let mut lab = Lab::empty();
    let digests = |lab: &Lab| Vec::from_iter(lab.load().unwrap().nodes().map(|node| node.config_digest.clone()));
    let (clean, files) = (digests(&lab), lab.files.clone());
    let habits: [fn(&str) -> String; 4] = [
        |text| format!("\u{feff}{text}"),
        |text| text.replace('\n', "\r\n"),
        |text| text.trim_end().to_owned(),
        |text| format!("{text}\n  \n"),
    ];
    for habit in habits {
        files.iter().for_each(|(path, text)| lab.write(path, &habit(text)));
        assert_eq!(digests(&lab), clean);
    }
}

#[tokio::test]
async fn a_ready_made_config_of_the_same_bundle_is_taken() {
    let mut lab = Lab::empty();
    let last = |lab: &Lab| lab.load().unwrap().nodes().last().unwrap().config.clone();
    let generated = last(&lab);
    lab.write("talos/w2.yaml", generated.text().expose_secret());
    lab.change(CLUSTER, "[talos/resolver.yaml]", "[]");
    lab.change(CLUSTER, "patches: [talos/gpu.yaml]", "config: talos/w2.yaml");
    assert_eq!(last(&lab), generated);
}
