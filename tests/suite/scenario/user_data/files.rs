//! What `validate` makes of user data.

use kedge_sim::Pve;
use secrecy::ExposeSecret;

use super::{DATA, PUBLIC, SECRET, with_data};
use crate::scenario::Lab;
use crate::scenario::hosts::SITE;

fn texts(lab: &Lab) -> Vec<String> {
    let desired = lab.load().unwrap();
    let data = desired.proxmox["lab"]
        .vms
        .iter()
        .flat_map(|it| &it.user_data);
    data.map(|it| it.text.expose_secret().to_owned()).collect()
}

#[tokio::test]
async fn a_value_cannot_change_the_yaml_around_it() {
    for value in [
        "a\nruncmd: [reboot]",
        "'\"\\",
        "*x",
        "{a: b}",
        "007",
        "no",
        "${kedge:vm.name}",
        "é\u{85}\u{2028}\0",
    ] {
        let mut lab = with_data(Pve::V9, SECRET, "agent: true");
        lab.set_token(value);
        let read = kedge_base::yaml::documents(&texts(&lab)[0]).unwrap()[0].expose_json();
        let files = serde_json::json!([{"path": "/etc/token", "content": value}]);
        assert_eq!(
            (read.as_object().unwrap().len(), &read["write_files"]),
            (2, &files)
        );
    }
}

#[tokio::test]
async fn a_script_gets_each_replica_s_own_values() {
    let script = "\r\n#!/bin/sh\r\necho ${kedge:vm.name} ${kedge:vm.number} ${kedge:vm.address} ${kedge:vms.app-1.net0.address} ${HOME}\r\n";
    let lab = with_data(Pve::V9, script, "replicas: 2");
    assert_eq!(
        texts(&lab)[1],
        "#!/bin/sh\necho app-2 2 192.0.2.12 192.0.2.11 ${HOME}\n"
    );
}

#[tokio::test]
async fn an_encrypted_file_counts_as_a_secret_and_needs_no_header() {
    let mut lab = with_data(Pve::V9, PUBLIC, "keepIso: true");
    lab.seal(DATA, "hostname: marker-of-a-whole-file\n");
    assert!(texts(&lab)[0].starts_with("#cloud-config\n\"hostname\" : \"marker-"));
    lab.change(SITE, "keepIso: true", "");
    assert!(
        lab.load()
            .err()
            .unwrap()
            .to_string()
            .contains("it holds a secret")
    );
}

#[tokio::test]
async fn each_mistake_names_its_place_and_its_cause() {
    let header = |body: &str| format!("#cloud-config\n{body}\n");
    let mistakes = [
        (
            "packages: [curl]".to_owned(),
            "",
            "must begin with `#cloud-config`",
        ),
        (
            format!("## template: jinja\n{PUBLIC}"),
            "",
            "no archives, includes or Jinja",
        ),
        (
            header("- a"),
            "",
            "data.yaml:2: a cloud-config must be a map",
        ),
        (header("a: 1\na: 2"), "", "data.yaml:3"),
        (header("runcmd: reboot"), "", "`runcmd` must be a list"),
        (
            header("runcmd:\n- echo a: b"),
            "",
            "data.yaml:3: a command has `: `",
        ),
        (
            header("a: ${kedge:vm.nam}"),
            "",
            "data.yaml:2: unknown variable",
        ),
        (
            header("a: ${kedge:vms.apq.address}"),
            "",
            "did you mean `app`",
        ),
        (
            header("a: ${kedge:vm.net1.address}"),
            "",
            "app has no fixed address on net1",
        ),
        (
            header("a: ${kedge:secret:none}"),
            "",
            "has no secret `none`",
        ),
        (header("a: ${kedge:file:../b}"), "", "../b"),
        (header("${kedge:vm.name}: a"), "", "only be used in a value"),
        (
            header("runcmd:\n- echo ${kedge:secret:token}"),
            "keepIso: true",
            "a shell would read as code",
        ),
        (
            "#!/bin/sh\n\necho '${kedge:secret:token}'".into(),
            "keepIso: true",
            "data.yaml:3: the value of",
        ),
        (SECRET.into(), "", "set `agent: true`"),
        (SECRET.into(), "agent: false", "set `agent: true`"),
        (
            header(&format!("a: {}", "b".repeat(1 << 20))),
            "",
            "up to 1 MiB",
        ),
        (
            PUBLIC.into(),
            "options: {ciupgrade: false}",
            "and so of `ciupgrade`",
        ),
        (
            PUBLIC.into(),
            "replicas: 250",
            "replica 245 would get 192.0.2.255",
        ),
        (PUBLIC.into(), "needs: [app]", "there is a cycle: app → app"),
        (PUBLIC.into(), "needs: [apq]", "did you mean `app`"),
    ];
    for (data, more, cause) in mistakes {
        let mut lab = with_data(Pve::V9, &data, more);
        lab.set_token("marker-x'; reboot");
        let said = lab
            .load()
            .err()
            .map(|it| it.to_string())
            .unwrap_or_default();
        assert!(
            said.contains(cause) && !said.contains("marker-"),
            "{cause}: {said}"
        );
    }
}
