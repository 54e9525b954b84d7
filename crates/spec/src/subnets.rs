//! The nodes' network must lie outside Kubernetes's own. Talos leaves an address in the pod or
//! service subnet out of its certificate, so after its first config such a node could not be
//! reached.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use kedge_machineconfig::{Config, Feature};
use kedge_model::Minor;

use super::Diagnostics;
use super::node::ClusterContext;
use super::node_list::Entry;

/// With Talos's defaults.
const SUBNETS: [(&str, &str); 2] = [("pod", "10.244.0.0/16"), ("service", "10.96.0.0/12")];

pub fn check(
    node: &Entry,
    config: &Config,
    contract: Minor,
    context: &ClusterContext,
    diagnostics: &mut Diagnostics,
) {
    let network = &context.file.network;
    let document = if Feature::MultiDocumentConfig.is_in(contract) {
        "KubeNetworkConfig"
    } else {
        "cluster.network"
    };
    for (kind, default) in SUBNETS {
        let listed = &config.identity()[format!("{kind} subnets").as_str()];
        let listed = if listed.is_empty() { default } else { listed };
        // A patch's value may be secret.
        let shown = if listed == default {
            format!(", {default}")
        } else {
            String::new()
        };
        let problem = |key: &[&str], relation: String| {
            let problem = context
                .source
                .problem(key, format!("{relation} Kubernetes's {kind} subnet{shown}"));
            problem.hint(format!(
                "move the nodes, or patch `{document}.{kind}Subnets` before the cluster is built"
            ))
        };
        for inner in listed
            .split(", ")
            .filter_map(|text| text.parse::<Ipv4Net>().ok())
        {
            let is_inside = |address: &Ipv4Addr| inner.contains(address);
            if let Some(subnet) = network.subnet.filter(|subnet| inner.contains(subnet)) {
                diagnostics.add(problem(&["network", "subnet"], format!("{subnet} lies in")));
            } else if let Some(ip) = node.ip.filter(is_inside) {
                diagnostics.add(problem(&node.key("ip"), format!("{ip} lies in")));
            } else if let Some(vip) = network.vip.filter(is_inside) {
                diagnostics.add(problem(&["network", "vip"], format!("{vip} lies in")));
            } else if let Some(subnet) = network.subnet.filter(|subnet| subnet.contains(&inner)) {
                // The nodes work, but their pods cannot reach that part of the network.
                diagnostics.warnings.insert(problem(
                    &["network", "subnet"],
                    format!("{subnet} contains"),
                ));
            }
        }
    }
}
