//! The same work done with the usual tools.

use kedge_model::NodeSpec;
use kedge_sim::Settings;
use serde_json::{Value, json};

use crate::LATENCIES;
use crate::process::{output, timed, typical};
use crate::site::{Site, shape};
use crate::table::{Row, added, median, ratio};

const NODES: usize = 100;
/// The newest that the talosctl of `.ci/install-tools` generates configs for.
const TALOS: &str = "v1.12.6";

pub fn ansible() -> Vec<Row> {
    let site = Site::built(shape(NODES));
    let (playbook, rules) = playbook(&site);
    site.write("playbook.json", &playbook.to_string());
    site.write(
        "ansible.cfg",
        "[defaults]\ngathering = explicit\n[connection]\npipelining = true\n",
    );
    let ansible = |tags| {
        let mut ansible = site.program("ansible-playbook");
        ansible.args([
            "--check",
            "--inventory",
            "localhost,",
            "--tags",
            tags,
            "playbook.json",
        ]);
        ansible.env("ANSIBLE_CONFIG", site.path("ansible.cfg"));
        let before = site.sim.stats().proxmox.reads;
        let recap = output(ansible.env("REQUESTS_CA_BUNDLE", site.path("site/proxmox-ca.pem")));
        assert!(
            recap.contains("changed=0") && site.sim.stats().proxmox.reads - before > NODES as u64,
            "{recap}"
        );
    };
    let row = |latency| {
        site.sim.set_latency(latency);
        let ours = typical(9, || output(&mut site.kedge(&["plan"])));
        // Most of Ansible's time goes on the rules, of which another site may have fewer.
        let (alone, _) = ratio(typical(3, || ansible("proxmox_vm_info")), ours);
        let (ratio, figure) = ratio(median((0..3).map(|_| timed(|| ansible("all")))), ours);
        let what = format!(
            "Ansible reading 100 VMs and {rules} against `kedge plan`, {}",
            added(latency)
        );
        Row::new(
            what,
            format!("{figure}; {alone:.1} × without the rules"),
            "at least 10 ×",
            ratio >= 10.0,
        )
    };
    LATENCIES.map(row).into()
}

/// One task for all the VMs, and one for each HA rule that kedge has made.
fn playbook(site: &Site) -> (Value, String) {
    let token = site.sim.token();
    let (_, api) = site.sim.settings().host_addresses().next().unwrap();
    let (user, (id, secret)) = token
        .split_once('!')
        .map(|(user, rest)| (user, rest.split_once('=').unwrap()))
        .unwrap();
    let task = |module: &str, mut arguments: Value| {
        let access = json!({
            "api_host": api.ip(), "api_port": api.port(), "validate_certs": true,
            "api_user": user, "api_token_id": id, "api_token_secret": secret,
        });
        json_patch::merge(&mut arguments, &access);
        json!({format!("community.proxmox.{module}"): arguments, "tags": module})
    };
    let mut tasks = vec![task(
        "proxmox_vm_info",
        json!({"type": "qemu", "config": "current"}),
    )];
    let rules = site.sim.inspect().ha_rules;
    for (name, rule) in &rules {
        let resources: Vec<_> = rule["resources"].split(',').collect();
        let rule = json!({
            "name": name, "state": "present", "type": rule["type"], "affinity": rule["affinity"], "resources": resources,
        });
        tasks.push(task("proxmox_cluster_ha_rules", rule));
    }
    let vars = json!({"ansible_python_interpreter": "{{ ansible_playbook_python }}"});
    let play = json!({"hosts": "localhost", "connection": "local", "vars": vars, "tasks": tasks});
    (
        json!([play]),
        kedge::report::counted(rules.len(), "HA rule"),
    )
}

pub fn render() -> Vec<Row> {
    let site = Site::unbuilt(
        shape(NODES),
        Settings {
            talos: TALOS.parse().unwrap(),
            ..Settings::default()
        },
    );
    let cluster = &site.desired.clusters["demo"];
    let generate = |node: &NodeSpec| {
        let mut talosctl = site.program("talosctl");
        talosctl.args([
            "gen",
            "config",
            "demo",
            &cluster.network.endpoint,
            "--with-secrets",
            "secrets.yaml",
        ]);
        talosctl.args([
            "--output-types",
            &node.role.to_string(),
            "--output",
            "-",
            "--talos-version",
            TALOS,
        ]);
        talosctl.args(["--kubernetes-version", &cluster.kubernetes.to_string()]);
        talosctl.args([
            "--config-patch",
            "@site/talos/resolver.yaml",
            "--with-docs=false",
            "--with-examples=false",
        ]);
        output(&mut talosctl);
    };
    let theirs = typical(3, || {
        let bundle = output(site.program("sops").args([
            "--config",
            "site/.sops.yaml",
            "-d",
            "site/secrets/demo.sops.yaml",
        ]));
        site.write("secrets.yaml", &bundle);
        for item in cluster.nodes.iter() {
            generate(item);
        }
    });
    // It renders and checks every node's config before it prints one.
    let (ratio, figure) = ratio(
        theirs,
        typical(9, || {
            output(&mut site.kedge(&["render", "demo-w1", "--show-secrets"]))
        }),
    );
    let what = "`sops -d` and `talosctl gen config` against kedge, to decrypt and render 100 nodes";
    vec![Row::new(what, figure, "at least 500 ×", ratio >= 500.0)]
}
