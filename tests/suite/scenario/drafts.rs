//! What `kedge adopt` drafts: all that a rebuild needs, with only what is secret encrypted.

use std::collections::BTreeSet;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use kedge_machineconfig::{PatchScope, Patches, make_readable, secret_text};
use kedge_sys::wire::machine::apply_configuration_request::Mode;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Lab;
use super::adoption::{FILE, Foreign, adopting};
use super::lab::MINUTE;
use crate::support::configs::{render_with, text};
use crate::support::foreign::address;

/// The worker's, without what differs between any two VMs.
fn hardware(lab: &Lab) -> BTreeSet<String> {
    let is_own = |field: &&str| {
        !field.contains("vm-204-")
            && !field.starts_with("uuid=")
            && !["discard=ignore", "size=4M"].contains(field)
    };
    let mut fields = BTreeSet::new();
    for (key, value) in lab.named("kube-w1").1.config {
        if !["description", "vmgenid", "meta", "boot"].contains(&key.as_str()) {
            let own = value.split(',').filter(is_own);
            fields.extend(own.map(|field| format!("{key}: {field}")));
        }
    }
    fields
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_rebuilt_from_the_draft_is_the_same() {
    let mut foreign = Foreign::plain().await;
    let lab = &foreign.lab;
    let old = lab.named("kube-w1").1.config;
    let (ip, gateway) = (address(&lab.sim, 14), address(&lab.sim, 1));
    let with = |key: &str, more: &str| format!("{},{more}", old[key]);
    lab.root_on_vm(
        "kube-w1",
        "PUT",
        "/config",
        &[
            ("scsi0", &with("scsi0", "serial=boot,mbps_rd=100")),
            ("scsi1", &with("scsi1", "serial=007,wwn=0x5000c50015ea71ac")),
            ("net0", &with("net0", "rate=12.5,trunks=10;20")),
            ("net1", "virtio,bridge=vmbr0,tag=7,link_down=1"),
            (
                "ipconfig0",
                &format!("ip={ip}/24,gw={gateway},ip6=2001:db8::14/64,gw6=2001:db8::1"),
            ),
            ("ipconfig1", "ip=192.0.2.14/24"),
            ("smbios1", &with("smbios1", "serial=rack4")),
            ("agent", "1,fstrim_cloned_disks=1"),
            ("vga", "serial0"),
            ("serial0", "socket"),
            ("ostype", "l26"),
            ("scsihw", "virtio-scsi-pci"),
            ("cpuunits", "200"),
            ("tablet", "0"),
            ("delete", "cores,scsi2"),
        ],
    );
    lab.root_on_vm("kube-w1", "POST", "/status/reboot", &[]);
    sleep(MINUTE * 5).await;
    lab.sim.edit_config_file(201, "args", "-cpu host");
    let mut found = hardware(lab);

    let (files, notes) = foreign.draft().await;
    assert!(notes.contains("the VM of kube-cp1: args"), "{notes}");
    let lab = &mut foreign.lab;
    lab.converge_with(adopting()).await;
    lab.change(FILE, "mode: observe", "mode: enforce");
    assert!(lab.plan().await.in_sync, "{}", files[FILE]);

    lab.root("DELETE", "/cluster/ha/resources/vm:204", &[]);
    lab.root_on_vm("kube-w1", "POST", "/status/stop", &[]);
    sleep(MINUTE).await;
    lab.root_on_vm("kube-w1", "DELETE", "", &[("purge", "1")]);
    sleep(MINUTE).await;
    lab.start();
    lab.settle().await;
    // A config leaves a default out.
    found.insert("cores: 1".into());
    let rebuilt = hardware(lab);
    let differing = Vec::from_iter(found.symmetric_difference(&rebuilt));
    assert!(differing.is_empty(), "{differing:?}\n{}", files[FILE]);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_a_new_host_name_has_left_behind_is_not_drafted() {
    let mut foreign = Foreign::patched("1.12.6", 11, |_| Vec::new()).await;
    let patch = "machine: {network: {hostname: renamed}}";
    let config = render_with(&foreign.inputs(11, 3), &foreign.bundle, &[patch]);
    let config = text(&config.unwrap().config);
    foreign.lab.person(|guests, now| {
        guests.person_applies("kube-w1", config.as_bytes(), Mode::Reboot, now)
    });
    sleep(MINUTE * 5).await;
    let (files, notes) = foreign.draft().await;
    assert!(files[FILE].contains("\n  renamed:") && !files[FILE].contains("\n  kube-w1:"));
    assert!(notes.contains("the Node kube-w1 is left out"), "{notes}");
}

const MANIFEST: &str = "apiVersion: v1
kind: Secret
metadata:
  name: shown-ca
  namespace: kube-system
data:
  ca.key: hidden-1
---
apiVersion: v1
kind: ConfigMap
metadata: {name: shown-config, namespace: kube-system}
data:
  mode: shown-tunnel
";

fn files_and_manifests(node: usize) -> Vec<String> {
    let file = |path: &str, mode: u32, content: &str| json!({"path": path, "op": "create", "permissions": mode, "content": content});
    let all = json!({"machine": {
        "env": {"no_proxy": "shown-hosts", "https_proxy": "http://u:hidden-2@proxy.example"},
        "registries": {"config": {"r.example": {"auth": {"username": "u", "password": "hidden-3"}}}},
        "files": [
            file("/var/a.toml", 0o644, "[shown-metrics]\naddress = \"0.0.0.0:11234\"\n"),
            file("/var/b.conf", 0o644, "user = shown-user\npassword = hidden-4\nagain hidden-3\n"),
            file("/var/c.conf", 0o600, "just hidden-5\n"),
            file("/var/d", 0o644, "hidden-6\n"),
        ],
    }});
    let extension = json!({"apiVersion": "v1alpha1", "kind": "ExtensionServiceConfig", "name": "tailscale",
        "environment": ["TS_AUTHKEY=hidden-7", "TS_ROUTES=shown-routes"]});
    let inline = json!({"cluster": {"inlineManifests": [{"name": "cni", "contents": MANIFEST}]}});
    let patches = [all, extension]
        .into_iter()
        .chain((node < 3).then_some(inline));
    patches.map(|patch| patch.to_string()).collect()
}

#[tokio::test(start_paused = true)]
async fn files_and_manifests_are_readable_but_for_their_secrets() {
    let mut foreign = Foreign::patched("1.12.6", 11, files_and_manifests).await;
    let (files, _) = foreign.draft().await;
    let all: String = files.values().cloned().collect();
    assert!(!all.contains("hidden-"), "{all}");
    for word in [
        "ca", "config", "tunnel", "hosts", "metrics", "user", "routes",
    ] {
        assert!(all.contains(&format!("shown-{word}")), "{word}: {all}");
    }
    foreign.assert_is_taken_over().await;
}

#[test]
fn a_secret_is_found_however_a_file_has_it() {
    let object = |kind: &str, rest: &str| {
        format!("apiVersion: v1\nkind: {kind}\nmetadata:\n  name: shown\n{rest}")
    };
    let texts = [
        "shown: 1\npassword: hidden\nshown: 2".into(),
        "shown = 1\n  auth = \"hidden\"\nshown = 2".into(),
        "{\"shown\": 1, \"apiKey\": \"hidden\"}".into(),
        "shown=1\nexport DB_PASSWORD_1=hidden".into(),
        "machine shown login me password hidden".into(),
        "# shown\nMONITOR ups@host 1 me hidden secondary".into(),
        "shown --token hidden".into(),
        "shown = https://me:hidden@example.org".into(),
        "shown:\n  token: |\n    hidden\n\n    hidden\n  shown: 1".into(),
        "tokens:\n- hidden\n- hidden\nshown: 1".into(),
        "tokens = [\n\"hidden\",\n]\nshown = 1".into(),
        "secret = \"\"\"\nhidden\n\"\"\"\nshown = 1".into(),
        "shown\n-----BEGIN RSA PRIVATE KEY-----\nhidden\n-----END RSA PRIVATE KEY-----\nshown = 1"
            .into(),
        "-----BEGIN CERTIFICATE-----\nshown0123456789abcdefGHIJ\n-----END CERTIFICATE-----".into(),
        "shown hidden4f9a7c21b8e04d6a".into(),
        "image: shown@sha256:4f9a7c21b8e04d6a4f9a7c21b8e04d6ashown".into(),
        object(
            "Secret",
            "stringData:\n  shown: hidden\n  shown.conf: |\n    hidden\ntype: shown",
        ),
        object("Secret", "data: {a: hidden}\ntype: shown"),
        object(
            "Secret",
            "  annotations:\n    kubectl.kubernetes.io/last-applied-configuration: |\n      hidden",
        ),
        "kind: List\nitems:\n- kind: Secret\n  data:\n    a: hidden".into(),
        "{\"kind\": \"Secret\", \"data\": {\"a\": \"hidden\"}}".into(),
        object(
            "Pod",
            "env:\n- name: API_TOKEN\n  value: hidden\n- name: MODE\n  value: shown",
        ),
        object("Pod", "env: [{name: API_TOKEN, value: hidden}]"),
        object(
            "Pod",
            "args:\n- --password\n- hidden\n- --mode=shown\n- --secret=hidden",
        ),
        object("Pod", "args: [\"--password\", \"hidden\"]"),
        object(
            "Pod",
            "tolerations:\n- key: shown\nvolumes:\n- secret:\n    secretName: shown",
        ),
    ];
    for text in texts {
        let mut left: String = text.clone();
        for span in secret_text::spans(&text, &[]).into_iter().rev() {
            left.replace_range(span, "…");
        }
        let shown = |text: &str| text.matches("shown").count();
        assert!(
            !left.contains("hidden") && shown(&left) == shown(&text),
            "{left}"
        );
    }
}

/// As helm stores it.
fn install(lab: &Lab, namespace: &str, name: &str, revision: u32, status: &str, values: &Value) {
    let release = json!({"name": name, "info": {"status": status}, "config": values,
        "chart": {"metadata": {"name": "hello", "version": format!("1.{revision}.0")}}});
    let mut zipper = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipper.write_all(release.to_string().as_bytes()).unwrap();
    let data = BASE64_STANDARD.encode(BASE64_STANDARD.encode(zipper.finish().unwrap()));
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "data": {"release": data}, "metadata": {
        "name": format!("sh.helm.release.v1.{name}.v{revision}"), "namespace": namespace,
        "labels": {"owner": "helm", "name": name, "version": revision.to_string(), "status": status},
    }});
    lab.person(|guests, now| guests.person_puts("kube", secret, now));
}

#[tokio::test(start_paused = true)]
async fn releases_are_listed_and_each_that_is_asked_for_becomes_a_component() {
    let mut foreign = Foreign::plain().await;
    let values = json!({
        "message": "yes", "on": "0644", "replicas": 2, "unset": null, "empty": {},
        "tolerations": [{"key": "shown-taint", "operator": "Exists"}],
        "db": {"user": "shown-user", "password": "hidden-1", "existingSecret": "shown-secret"},
        "env": [{"name": "API_TOKEN", "value": "hidden-2"}],
        "url": "postgres://me:hidden-3@db",
    });
    install(&foreign.lab, "default", "shop", 1, "deployed", &values);
    install(&foreign.lab, "default", "shop", 2, "failed", &json!({}));
    install(&foreign.lab, "kube-system", "other", 3, "deployed", &values);
    let wanted = |text: &str| [text.parse().unwrap()];
    let refusal = foreign
        .draft_all(Vec::new(), &wanted("shoop=https://charts.example"))
        .await;
    assert!(
        refusal
            .unwrap_err()
            .to_string()
            .contains("no Helm release `shoop`")
    );

    let draft = foreign
        .draft_all(Vec::new(), &wanted("shop=https://charts.example"))
        .await;
    let (files, notes) = draft.unwrap();
    assert!(
        notes.contains("kube-system/other (hello 1.3.0)") && !notes.contains("shop"),
        "{notes}"
    );
    assert!(files.values().all(|text| !text.contains("hidden-")));
    assert_eq!(
        files["k8s/shop/values-kube.yaml"].matches("shown-").count(),
        3
    );
    let site = foreign.lab.load().unwrap();
    let component = site.clusters["kube"].component("shop").unwrap();
    let release = component.release.as_ref().unwrap();
    assert_eq!(
        (
            &*component.namespace,
            &*release.chart.name,
            release.version.to_string(),
            &*release.values
        ),
        ("default", "hello", "1.1.0".into(), &values)
    );
}

#[test]
fn a_secret_is_stored_without_its_quotes() {
    let manifest = "password: \"one\"\ntoken: 'it''s'\n";
    let document = json!({"apiVersion": "v1alpha1", "kind": "KubeInlineManifestConfig", "name": "a", "manifest": manifest});
    let mut patches = Patches::default();
    patches.secret = kedge_base::yaml::documents(&document.to_string()).unwrap();
    let mut patches = [(PatchScope::All, patches)].into();
    let mut stored = Vec::new();
    make_readable(&mut patches, &mut |key, secret| {
        stored.push(secret.to_owned());
        key.to_owned()
    });
    assert_eq!(
        patches[&PatchScope::All].with_variables[0].expose_json()["manifest"],
        "password: \"${kedge:secret:password}\"\ntoken: ${kedge:secret:token}\n"
    );
    assert_eq!(stored, ["one", "'it''s'"]);
}
