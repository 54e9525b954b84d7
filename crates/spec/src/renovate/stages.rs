//! Gives each stage's own version a pull request of its own. Renovate would otherwise put all the
//! updates of one dependency on one branch.

use std::collections::BTreeMap;

use kedge_model::{Cluster, Feed, Pin, Upstream};

/// Wherever a dependency has several files, names each after the first cluster that uses it. The
/// one that most clusters share, if there is one, keeps Renovate's plain branch.
pub fn assign(pins: &mut [Pin], clusters: &BTreeMap<String, Cluster>) {
    let mut by_upstream = BTreeMap::<_, Vec<_>>::new();
    for pin in pins.iter_mut().filter(|pin| pin.only_for.is_none()) {
        let users = users(pin, clusters);
        by_upstream
            .entry(pin.upstream.clone())
            .or_default()
            .push((pin, users));
    }
    for pins in by_upstream.values_mut().filter(|pins| pins.len() > 1) {
        pins.sort_by_key(|(_, users)| users.len());
        pins.pop_if(|(_, users)| users.len() > 1);
        for (pin, users) in pins {
            pin.only_for = users.first().cloned();
        }
    }
}

fn users(pin: &Pin, clusters: &BTreeMap<String, Cluster>) -> Vec<String> {
    let is_its = |feed: &Feed| match pin.upstream {
        Upstream::Talos => *feed == Feed::Talos,
        Upstream::Kubernetes => *feed == Feed::Kubernetes,
        _ => matches!(feed, Feed::ChartVersion(_)),
    };
    let uses = |cluster: &&Cluster| {
        let file = cluster.files.get(&pin.path);
        file.is_some_and(|file| file.feeds.iter().any(is_its))
    };
    let users = clusters.values().filter(uses);
    users.map(|cluster| cluster.name.clone()).collect()
}
