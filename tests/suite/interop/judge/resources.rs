//! kedge's client against COSI's own server, which holds the resources of
//! `tests/judge/resources.go`.

use std::net::Ipv4Addr;
use std::sync::Arc;

use kedge_io::clients::Sockets;
use kedge_io::clients::talos::TalosClient;
use kedge_machineconfig::KubeComponent;
use kedge_model::{Role, Stage, Version};
use kedge_sim::claim_network;
use kedge_sys::clock::Clock;
use serde_json::json;

use super::{Judge, MINORS};
use crate::support::configs::{inputs, render_with, text};

#[tokio::test]
#[ignore = "interop"]
async fn kedge_reads_each_releases_resources() {
    let network = claim_network().unwrap();
    for talos in MINORS {
        let mut judge = Judge::of(talos);
        let address = Ipv4Addr::new(127, network.number(), 1, talos as u8);
        let rendered = render_with(&inputs(talos, Role::ControlPlane), &judge.bundle, &[]);
        let config = text(&rendered.unwrap().config);
        let arguments = json!({"address": address, "secrets": judge.secrets(), "config": config});
        let version: Version = judge.ask("serve", arguments).unwrap();
        assert_eq!(version.minor().minor, talos);
        let client = TalosClient::new(Arc::new(Sockets), Clock::System, judge.bundle.clone());
        let node = client.node(address);

        let (stage, unmet) = node.status().await.unwrap();
        let unmet = Vec::from_iter(unmet.iter().map(|it| (&*it.name, &*it.reason)));
        assert_eq!(stage, Stage::Running);
        assert_eq!(unmet, [("nodeReady", "not ready: no CNI")]);
        assert_eq!(node.version_resource().await.unwrap(), Some(version));
        assert!(node.has_secure_boot().await.unwrap());
        assert_eq!(node.schematic().await.unwrap().unwrap(), "1234e567");

        let hardware = node.hardware_ids().await.unwrap();
        assert_eq!(hardware.uuid, "0a1b2c3d-0000-4000-8000-000000000001");
        assert_eq!(hardware.macs, ["12:24:11:00:00:01"]);

        let (active, persistent) = node.configs().await.unwrap();
        assert_eq!(*active.bytes, config.as_bytes());
        assert_eq!(*persistent.unwrap().bytes, config.as_bytes());
        assert!(active.updated.is_some());

        let restarts = node.restarts(active.updated).await.unwrap();
        let versions = json!({"talos.dev/config-version": "3", "talos.dev/secrets-version": "2"});
        assert_eq!(
            json!(restarts.static_pods[&KubeComponent::ApiServer]),
            versions
        );
        assert!(!restarts.is_kubelet_outdated);

        let manifests = node.manifests().await.unwrap();
        assert_eq!(manifests, [json!({"kind": "Namespace"})]);
        assert!(!node.has_all_manifests().await.unwrap());
    }
}
