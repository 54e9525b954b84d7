//! Sites of several clusters: `demo`, `demo2` and so on, each a control plane and a worker.

mod sharing;
mod stages;

use std::time::Duration;

use kedge::demo::Shape;
use kedge::report::{Report, WaitReport};
use kedge_model::Blocker;
use kedge_sim::guests::Service;
use kedge_sim::{GuestFault, Settings};

use super::Lab;

pub const VERSION: &str = "talos/version";
pub const SHARED_PATCH: &str = "talos/shared.yaml";
pub const WORKLOAD: &str = "k8s/store/store.yaml";
pub const OLD: &str = "v1.14.3";
pub const NEW: &str = "v1.14.4";

pub fn file(cluster: &str) -> String {
    format!("clusters/{cluster}.yaml")
}

pub fn own_patch(cluster: &str) -> String {
    format!("talos/{cluster}.yaml")
}

/// The component's Deployment. The pods of a tag that ends in `-bad` find no node.
pub fn workload(tag: &str) -> String {
    let selector = if tag.ends_with("-bad") {
        ", nodeSelector: {gpu: 'yes'}"
    } else {
        ""
    };
    let text = super::components::workload("Deployment", "store");
    text.replace("store:1'}]", &format!("store:{tag}'}}]{selector}"))
}

pub fn sysctl(name: &str, value: impl std::fmt::Display) -> String {
    format!("machine: {{sysctls: {{{name}: '{value}'}}}}")
}

impl Lab {
    /// All share `VERSION`, `SHARED_PATCH` and the component `store`, and each has its `own_patch`.
    pub fn fleet(clusters: u8) -> Self {
        let mut lab = Self::empty_with(Settings::default(), Shape { clusters, nodes: 2 });
        let names: Vec<_> = lab.load().unwrap().clusters.into_keys().collect();
        lab.write(SHARED_PATCH, &sysctl("vm.shared", 0));
        lab.write(WORKLOAD, &workload("1"));
        lab.write(
            "k8s/store/component.yaml",
            &format!("timeout: 3m\nmanifests: {{before: [{WORKLOAD}]}}\n"),
        );
        for name in names {
            let own = own_patch(&name);
            lab.write(&own, &sysctl("vm.own", 0));
            let text = lab.files[&file(&name)]
                .replace("  settle: 1s\n", "")
                .replace("ha: true\n", "components: [store]\n")
                .replace(
                    "resolver.yaml]",
                    &format!("resolver.yaml, {SHARED_PATCH}, {own}]"),
                );
            lab.write(&file(&name), &text);
            lab.policy_of(&name, "allowDowntime: true");
            lab.policy_of(&name, "healthTimeout: 3m");
        }
        lab
    }

    pub fn policy_of(&mut self, cluster: &str, line: &str) {
        self.change(&file(cluster), "policy:\n", &format!("policy:\n  {line}\n"));
    }

    pub fn put_after(&mut self, cluster: &str, stage: &str, soak: Duration) {
        let soak = soak.as_secs();
        self.policy_of(cluster, &format!("after: [{stage}]\n  soak: {soak}s"));
    }

    /// Makes the kubelet fail on a version.
    pub fn spoil(&self, version: &str) {
        self.inject(GuestFault::UnhealthyOnVersion {
            service: Service::Kubelet,
            version: version.parse().unwrap(),
            node: None,
        });
    }

    pub fn nodes_on(&self, version: &str) -> Vec<String> {
        let nodes = self.world().guests.nodes.into_iter();
        let on_it = nodes.filter(|(_, node)| node.version.to_string() == version);
        on_it.map(|(name, _)| name).collect()
    }

    pub fn nodes_with(&self, text: &str) -> Vec<String> {
        let nodes = self.world().guests.nodes.into_iter();
        let with_it = nodes.filter(|(_, node)| {
            (node.active_config.as_ref()).is_some_and(|config| config.to_string().contains(text))
        });
        with_it.map(|(name, _)| name).collect()
    }

    pub fn clusters_with_image(&self, image: &str) -> Vec<String> {
        let has_it = |cluster: &String| {
            let workloads =
                (self.sim).with_guests(|guests, _| guests.objects(cluster, "Deployment"));
            workloads
                .iter()
                .any(|it| it["spec"].to_string().contains(image))
        };
        let clusters = self.world().guests.clusters.into_keys();
        clusters.filter(has_it).collect()
    }
}

/// The first wait of a cluster for another.
#[track_caller]
fn wait_of<'a>(report: &'a Report, cluster: &str) -> &'a WaitReport {
    let changes = report.changes.iter();
    let mut waits = changes
        .filter(|change| change.cluster.as_deref() == Some(cluster))
        .filter_map(|change| change.waits.as_ref());
    waits
        .find(|wait| wait.on == Blocker::Cluster)
        .unwrap_or_else(|| panic!("{cluster} waits for no cluster: {report:#?}"))
}

#[track_caller]
fn assert_held(report: &Report, cluster: &str, words: &str) {
    let reason = &wait_of(report, cluster).reason;
    assert!(reason.contains(words), "{cluster}: {reason}");
}
