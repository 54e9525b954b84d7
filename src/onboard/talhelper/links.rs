//! From Talos 1.12, talhelper turns `networkInterfaces` into a document for each link. These are
//! the same, by name too.

use serde_json::{Value, json};

use super::settings::{document, items};
use kedge_machineconfig::compatibility::NEWEST_KNOWN;
use kedge_machineconfig::schema::{self, Dialect};

const KNOWN: &str = "interface deviceSelector addresses routes mtu dhcp dhcpOptions vip vlans bond bridge wireguard";
const SELECTORS: [(&str, &str); 5] = [
    ("hardwareAddr", "mac(link.hardware_addr)"),
    ("permanentAddr", "mac(link.permanent_addr)"),
    ("busPath", "link.bus_path"),
    ("driver", "link.driver"),
    ("pciID", "link.pciid"),
];
const BOND_NAMES: [(&str, &str); 4] = [
    ("mode", "bondMode"),
    ("arpIPTarget", "arpIpTargets"),
    ("tlbDynamicLb", "tlbLogicalLb"),
    ("peerNotifyDelay", "peerNotifDelay"),
];

/// Tells `lose` of each key that has no counterpart.
pub fn documents(interfaces: &Value, lose: &mut impl FnMut(&str)) -> Vec<Value> {
    let mut taken: Vec<_> = items(interfaces)
        .filter_map(|link| link["interface"].as_str().map(String::from))
        .collect();
    let mut documents = Vec::new();
    for link in items(interfaces) {
        let keys = link.as_object().into_iter().flat_map(|keys| keys.keys());
        for key in keys.filter(|key| !KNOWN.split(' ').any(|known| known == *key)) {
            lose(key);
        }
        let name = link["interface"]
            .as_str()
            .map_or_else(|| free_name(link, &mut taken), String::from);
        documents.extend(alias(&name, &link["deviceSelector"]));
        let (kind, own) = if link["bond"].is_object() {
            (
                "BondConfig",
                bond(&name, &link["bond"], &mut documents, lose),
            )
        } else if link["bridge"].is_object() {
            let bridge = &link["bridge"];
            let filtering =
                json!({"filtering": (bridge["vlan"]["vlanFiltering"] == true).then_some(true)});
            (
                "BridgeConfig",
                json!({"links": bridge["interfaces"], "stp": bridge["stp"], "vlan": filtering}),
            )
        } else if link["wireguard"].is_object() {
            ("WireguardConfig", link["wireguard"].clone())
        } else {
            ("LinkConfig", json!({}))
        };
        documents.extend(with_addresses(kind, &name, own, link));
        for vlan in items(&link["vlans"]) {
            let own = json!({"vlanID": vlan["vlanId"], "parent": name});
            documents.extend(with_addresses(
                "VLANConfig",
                &format!("{name}.{}", vlan["vlanId"]),
                own,
                vlan,
            ));
        }
    }
    documents
}

fn free_name(link: &Value, taken: &mut Vec<String>) -> String {
    let mut stems = [("bond", "bond"), ("bridge", "br"), ("wireguard", "wg")].into_iter();
    let stem = stems
        .find(|(key, _)| link[key].is_object())
        .map_or("ethSel", |(_, stem)| stem);
    let name = (0..)
        .map(|number| format!("{stem}{number}"))
        .find(|name| !taken.contains(name))
        .unwrap_or_default();
    taken.push(name.clone());
    name
}

fn alias(name: &str, selector: &Value) -> Option<Value> {
    let globs = SELECTORS
        .iter()
        .filter_map(|(key, of)| Some(format!("glob(\"{}\", {of})", selector[key].as_str()?)));
    let physical = selector["physical"]
        .as_bool()
        .map(|is| format!("link.type {} 1", if is { "==" } else { "!=" }));
    let condition = Vec::from_iter(globs.chain(physical)).join(" && ");
    (!condition.is_empty()).then(|| {
        document(
            "LinkAliasConfig",
            &json!({"name": name, "selector": {"match": condition}}),
        )
    })
}

fn bond(
    name: &str,
    bond: &Value,
    documents: &mut Vec<Value>,
    lose: &mut impl FnMut(&str),
) -> Value {
    let mut links = Vec::from_iter(items(&bond["interfaces"]).cloned());
    for (number, selector) in items(&bond["deviceSelectors"]).enumerate() {
        documents.extend(alias(&format!("{name}-m{number}"), selector));
        links.push(format!("{name}-m{number}").into());
    }
    let mut own = json!({"links": links});
    let options = bond.as_object().into_iter().flatten();
    for (key, value) in
        options.filter(|(key, _)| !["interfaces", "deviceSelectors"].contains(&key.as_str()))
    {
        let renamed = BOND_NAMES
            .iter()
            .find(|(old, _)| old == key)
            .map_or(key.as_str(), |(_, new)| new);
        let mut fields = schema::record("BondConfig").fields(Dialect::of(NEWEST_KNOWN));
        match fields.find(|field| field.name.eq_ignore_ascii_case(renamed)) {
            Some(field) => own[field.name] = value.clone(),
            None => lose(&format!("bond.{key}")),
        }
    }
    own
}

/// The link's own document, unless it would say nothing, and those for its DHCP and its VIP.
fn with_addresses(kind: &str, name: &str, mut own: Value, link: &Value) -> Vec<Value> {
    let address = |text: &str| match (text.contains('/'), text.contains(':')) {
        (true, _) => json!({"address": text}),
        (false, is_v6) => json!({"address": format!("{text}/{}", if is_v6 { 128 } else { 32 })}),
    };
    let route = |route: &Value| {
        let destination = route["network"]
            .as_str()
            .filter(|network| !["0.0.0.0/0", "::/0", ""].contains(network));
        let [gateway, source, metric, mtu] =
            ["gateway", "source", "metric", "mtu"].map(|key| &route[key]);
        json!({"destination": destination, "gateway": gateway, "source": source, "metric": metric, "mtu": mtu})
    };
    let addresses = Vec::from_iter(
        items(&link["addresses"])
            .filter_map(Value::as_str)
            .map(address),
    );
    let routes = Vec::from_iter(items(&link["routes"]).map(route));
    let is_needed = kind != "LinkConfig"
        || !addresses.is_empty()
        || !routes.is_empty()
        || link["mtu"].is_number();
    own["name"] = name.into();
    own["mtu"] = link["mtu"].clone();
    own["addresses"] = addresses.into();
    own["routes"] = routes.into();

    let options = &link["dhcpOptions"];
    let has_dhcp = link["dhcp"] == true;
    let lease = json!({"name": name, "routeMetric": options["routeMetric"]});
    let documents = [
        is_needed.then(|| document(kind, &own)),
        (has_dhcp && options["ipv4"] != false).then(|| document("DHCPv4Config", &lease)),
        (has_dhcp && options["ipv6"] == true).then(|| document("DHCPv6Config", &lease)),
        link["vip"]["ip"]
            .as_str()
            .map(|vip| document("Layer2VIPConfig", &json!({"name": vip, "link": name}))),
    ];
    documents.into_iter().flatten().collect()
}
