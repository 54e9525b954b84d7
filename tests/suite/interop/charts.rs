//! Where charts come from: a real registry, and a repository that wants a password.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::components::{helm_runs, releases, site_with};
use crate::process::{CLUSTER, Site, eventually};
use crate::support::programs::Run;

const PASSWORD: &str = "marker-login-Fp20XcTb5";
const PASSWORD_IN_BCRYPT: &str = "$2b$04$fl6kVV2tNdgRuSBRHgT9RubdA7CHltKouVkaan.Bp3Kz55ZWcjxUm";
const LOGIN: &str = "credentials: {username: robot, password: {secret: charts}}";
const CNI: &str = "apiVersion: apps/v1
kind: DaemonSet
metadata: {name: cilium}
spec:
  selector: {matchLabels: {app: cilium}}
  template:
    metadata: {labels: {app: cilium}}
    spec:
      hostNetwork: true
      tolerations: [{operator: Exists}]
      containers: [{name: agent, image: registry.example/cilium}]
";

struct Registry(Child, SocketAddr);

impl Registry {
    fn start(site: &Site) -> Self {
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let config = json!({
            "version": 0.1,
            "storage": {"inmemory": {}},
            "auth": {"htpasswd": {"realm": "charts", "path": "htpasswd"}},
            "http": {"addr": address, "tls": {"certificate": "site/registry.pem", "key": "registry.key"}},
        });
        site.write("registry.pem", &own.cert.pem());
        for (name, text) in [
            ("registry.key", own.signing_key.serialize_pem()),
            ("htpasswd", format!("robot:{PASSWORD_IN_BCRYPT}\n")),
            ("registry.json", config.to_string()),
        ] {
            std::fs::write(site.home().join(name), text).unwrap();
        }
        let mut command = site.real("docker-registry serve registry.json");
        let registry = Self(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
            address,
        );
        eventually("the registry", || TcpStream::connect(address).is_ok());
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Serves a folder to those who know the password.
fn serve_repository(folder: PathBuf) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, login) = (
        listener.local_addr().unwrap(),
        BASE64_STANDARD.encode(format!("robot:{PASSWORD}")),
    );
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let (status, body) = if head.iter().any(|line| line.ends_with(&login)) {
                (
                    "200 OK",
                    std::fs::read(folder.join(&head[0].split(' ').nth(1).unwrap()[1..])).unwrap(),
                )
            } else {
                ("401 Unauthorized", Vec::new())
            };
            let head = format!(
                "HTTP/1.0 {status}\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            let _ = stream.write_all(&[head.into_bytes(), body].concat());
        }
    });
    address
}

/// Serves `packages`, and gives the lines of a component that fetches from there.
pub fn repository_with_login(site: &Site) -> String {
    site.set_secret("charts", PASSWORD);
    format!(
        "repository: http://{}\n{LOGIN}\n",
        serve_repository(site.home().join("packages"))
    )
}

/// Leaves the archive in `packages`.
fn package(site: &Site, name: &str, template: &str) {
    site.write(
        &format!("../{name}/Chart.yaml"),
        &format!("apiVersion: v2\nname: {name}\nversion: 1.0.0\n"),
    );
    site.write(&format!("../{name}/templates/all.yaml"), template);
    site.real(&format!("helm package {name} --destination packages"))
        .succeed();
    site.write(&format!("k8s/{name}/version"), "v1.0.0\n");
}

fn a_cni_from_a_registry_makes_the_nodes_ready(helm: &str) {
    let site = site_with(helm);
    let registry = Registry::start(&site);
    package(&site, "cilium", CNI);
    let login = format!("--ca-file site/registry.pem --username robot --password {PASSWORD}");
    site.real(&format!(
        "helm push packages/cilium-1.0.0.tgz oci://{}/charts {login}",
        registry.1
    ))
    .succeed();
    package(
        &site,
        "sign",
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: sign}\n",
    );
    site.real("helm repo index packages").succeed();
    let repository = serve_repository(site.home().join("packages"));

    site.write(
        "talos/cni.yaml",
        "apiVersion: v1alpha1\nkind: KubeFlannelCNIConfig\n$patch: delete\n",
    );
    site.change(
        CLUSTER,
        "    all:",
        "    controlplane: [talos/cni.yaml]\n    all:",
    );
    site.change(CLUSTER, "[hello]", "[hello, cilium, sign]");
    site.change(
        "k8s/hello/component.yaml",
        "namespace:",
        "after: [cilium]\nnamespace:",
    );
    let cilium = format!(
        "chart: oci://{}/charts/cilium\nca: registry.pem\nnamespace: kube-system\n{LOGIN}\n",
        registry.1
    );
    site.write("k8s/cilium/component.yaml", &cilium);
    site.write(
        "k8s/sign/component.yaml",
        &format!("chart: sign\nrepository: http://{repository}\n{LOGIN}\n"),
    );
    let ready = || {
        Vec::from_iter(
            site.sim()
                .inspect()
                .guests
                .nodes
                .values()
                .map(|node| node.ready),
        )
    };

    site.set_secret("charts", "mistaken");
    site.commit();
    let daemon = site.daemon();
    for component in ["component cilium", "component sign"] {
        let is_told = |line: &serde_json::Value| {
            let message = line["message"].as_str().unwrap().to_lowercase();
            message.contains("the chart cannot be fetched") && message.contains("unauthorized")
        };
        eventually("a refused login", || {
            daemon.lines("object", component).iter().any(is_told)
        });
    }
    assert!(!ready().contains(&true));

    site.set_secret("charts", PASSWORD);
    site.await_sync(&site.commit());
    eventually("Ready nodes", || ready() == [true; 2]);
    assert_eq!(
        releases(&site),
        [
            "cilium-1.0.0 1 deployed",
            "hello-1.0.0 1 deployed",
            "sign-1.0.0 1 deployed"
        ]
    );
    assert!(!helm_runs(&site).contains(PASSWORD) && !daemon.log().contains(PASSWORD));
}

#[test]
#[ignore = "interop"]
fn a_cni_from_a_registry_makes_the_nodes_ready_with_helm_4() {
    a_cni_from_a_registry_makes_the_nodes_ready("helm");
}

#[test]
#[ignore = "interop"]
fn a_cni_from_a_registry_makes_the_nodes_ready_with_helm_3() {
    a_cni_from_a_registry_makes_the_nodes_ready("helm3");
}
