//! Checks requests against Proxmox's published API schema, with none of the simulator's own tables.

mod tables;

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::{LazyLock, Mutex};

use kedge_sim::{Pve, Request, Settings, Simulator};
use percent_encoding::percent_decode_str;
use regex::bytes::{Regex, RegexBuilder};
use serde_json::{Value, json};

use crate::scenario::examples::documented_role;
use crate::sim_proxmox::rig::Rig;

type Values = BTreeMap<String, String>;

const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?";
const IPV4: &str = r"\d{1,3}(\.\d{1,3}){3}";

/// Panics unless the simulator has had requests, and Proxmox would have accepted the form of each.
///
/// Asking version 8 for HA rules is allowed: its 501 is how a client learns that there are none.
/// Without the schema, this says which test went unaudited, and lets it go on.
#[track_caller]
pub fn assert_valid(simulator: &Simulator) {
    assert!(
        !simulator.proxmox_requests().is_empty(),
        "no request reached Proxmox"
    );
    if super::folder().is_none() {
        let thread = std::thread::current();
        let test = thread.name().unwrap_or("a test");
        let line = format!(
            "did not run: the schema audit of {test} (no ../shared, and KEDGE_UPSTREAM_DATA is not set)\n"
        );
        // The harness would capture `eprintln!`, and hide it when the test passes.
        std::io::stderr().write_all(line.as_bytes()).unwrap();
        return;
    }
    assert_none_is_invalid(simulator);
}

/// With `KEDGE_AUDIT` set, as in CI when it has the schema, the scenario and process tests have
/// their requests checked too.
pub fn audit(simulator: &Simulator) {
    if std::env::var_os("KEDGE_AUDIT").is_some() {
        assert_none_is_invalid(simulator);
    }
}

const STAGED_IN_9: [&str; 3] = [
    "/cluster/sdn/fabrics/all",
    "/cluster/sdn/prefix-lists",
    "/cluster/sdn/route-maps/entries",
];

#[track_caller]
fn assert_none_is_invalid(simulator: &Simulator) {
    static SCHEMAS: [LazyLock<Schema>; 2] = [
        LazyLock::new(|| Schema::of(Pve::V8)),
        LazyLock::new(|| Schema::of(Pve::V9)),
    ];
    let (pve, mut requests) = (simulator.settings().pve, simulator.proxmox_requests());
    requests.retain(|sent| {
        !(pve == Pve::V8
            && sent.method == "GET"
            && (sent.path == "/cluster/ha/rules" || STAGED_IN_9.contains(&&*sent.path)))
    });
    let check = |sent: &Request| SCHEMAS[usize::from(pve == Pve::V9)].check(sent);
    let wrong = |sent: &Request| {
        Some(format!(
            "{} {}: {}",
            sent.method,
            sent.path,
            check(sent).err()?
        ))
    };
    let wrong: Vec<_> = requests.iter().filter_map(wrong).collect();
    assert!(
        wrong.is_empty(),
        "invalid by the schema:\n{}",
        wrong.join("\n")
    );
}

struct Schema {
    document: Value,
    role: Vec<&'static str>,
    patterns: Mutex<BTreeMap<String, Regex>>,
}

impl Schema {
    fn of(pve: Pve) -> Self {
        let file = if pve == Pve::V9 {
            "data/proxmox/pve-api.json"
        } else {
            "data/proxmox/pve-api-8.json"
        };
        let mut document: Value = serde_json::from_str(&super::read(file)).unwrap();
        // These are from 9.2. But for disarming HA, version 8 has them too.
        let more: Value =
            serde_json::from_str(&super::read("data/proxmox/pve-api-more.json")).unwrap();
        for part in ["paths", "formats"] {
            for (name, entry) in more[part].as_object().unwrap() {
                if pve == Pve::V9 || !name.ends_with("arm-ha") {
                    document[part][name] = entry.clone();
                }
            }
        }
        // By pve-manager's source, anyone may list these.
        document["paths"]["/cluster/mapping/pci"] =
            json!({"GET": {"permissions": {"user": "all"}, "parameters": {}}});
        // By pve-manager's source too.
        let text = json!({"type": "string"});
        let of_ceph = |parameters| json!({"GET": {"permissions": {"check": ["perm", "/", ["Sys.Audit"]]}, "parameters": parameters}});
        for daemons in ["osd", "mon", "mds"] {
            document["paths"][format!("/nodes/{{node}}/ceph/{daemons}")] =
                of_ceph(json!({"node": text}));
        }
        let one_of = |words: &[&str]| json!({"type": "string", "enum": words});
        document["paths"]["/nodes/{node}/ceph/cmd-safety"] = of_ceph(json!({
        "node": text, "id": text, "service": one_of(&["osd", "mon", "mds"]), "action": one_of(&["stop", "destroy"]),
        }));
        // No extract has these. They are as the web interface calls them.
        let pending = json!({"type": "boolean", "optional": 1});
        for path in STAGED_IN_9.into_iter().filter(|_| pve == Pve::V9) {
            document["paths"][path] = json!({"GET": {"permissions": {"user": "all"}, "parameters": {"pending": pending}}});
        }
        Self {
            document,
            role: documented_role(pve),
            patterns: Default::default(),
        }
    }

    fn check(&self, request: &Request) -> Result<(), String> {
        let segments: Vec<_> = request.path.trim_end_matches('/').split('/').collect();
        let fits = |path: &str| {
            path.split('/').count() == segments.len()
                && path
                    .split('/')
                    .zip(&segments)
                    .all(|(part, segment)| part.starts_with('{') || part == *segment)
        };
        let mut paths = self.document["paths"].as_object().unwrap().iter();
        let (path, methods) = paths.find(|(path, _)| fits(path)).ok_or("no such path")?;
        let method = methods.get(&request.method).ok_or("no such method")?;
        if method["allowtoken"] == 0 {
            return Err("not for API tokens".to_owned());
        }
        if !is_granted(&method["permissions"]["check"], &self.role) {
            return Err(format!(
                "the documented role does not pass {}",
                method["permissions"]["check"]
            ));
        }
        let mut values = request.parameters.clone();
        for (part, segment) in path
            .split('/')
            .zip(&segments)
            .filter(|(part, _)| part.starts_with('{'))
        {
            values.insert(
                part.trim_matches(['{', '}']).into(),
                percent_decode_str(segment).decode_utf8_lossy().into(),
            );
        }
        self.check_all(&method["parameters"], &values)
    }

    fn check_all(&self, table: &Value, values: &Values) -> Result<(), String> {
        for (key, rule) in table.as_object().unwrap() {
            if rule["optional"] != 1 && rule.get("alias").is_none() && !values.contains_key(key) {
                return Err(format!("{key} is missing"));
            }
        }
        values.iter().try_for_each(|(key, value)| {
            let numbered = format!(
                "{}[n]",
                key.trim_end_matches(|letter: char| letter.is_ascii_digit())
            );
            let rule = table.get(key).or(table
                .get(&numbered)
                .filter(|_| key.ends_with(char::is_numeric)));
            let rule = rule.ok_or_else(|| format!("{key} is unknown"))?;
            if let Some(other) = rule["requires"]
                .as_str()
                .filter(|other| !values.contains_key(*other))
            {
                return Err(format!("{key} needs {other}"));
            }
            let kind = rule["type-property"]
                .as_str()
                .and_then(|property| values.get(property));
            if kind.is_some_and(|kind| {
                !rule["instance-types"]
                    .as_array()
                    .unwrap()
                    .contains(&json!(kind))
            }) {
                return Err(format!("{key} is for another type"));
            }
            self.check_value(rule, value)
                .map_err(|why| format!("{key}: {why}"))
        })
    }

    fn check_value(&self, rule: &Value, value: &str) -> Result<(), String> {
        let bound = |name: &str| {
            rule[name]
                .as_f64()
                .or_else(|| rule[name].as_str()?.parse().ok())
        };
        let in_range = |n: f64| {
            bound("minimum").is_none_or(|least| n >= least)
                && bound("maximum").is_none_or(|most| n <= most)
        };
        let typed = match rule["type"].as_str() {
            Some("boolean") => matches!(value, "0" | "1"),
            Some("integer") => value
                .parse::<i64>()
                .is_ok_and(|number| in_range(number as f64)),
            Some("number") => value.parse().is_ok_and(in_range),
            _ => bound("maxLength").is_none_or(|most| value.chars().count() as f64 <= most),
        };
        let listed = rule["enum"]
            .as_array()
            .is_none_or(|words| words.contains(&json!(value)));
        if !typed
            || !listed
            || !rule["pattern"]
                .as_str()
                .is_none_or(|pattern| self.matches(pattern, value))
        {
            return Err(format!("{value:?} does not fit {rule}"));
        }
        match &rule["format"] {
            Value::Null => Ok(()),
            Value::String(name) => self.check_format(name, value),
            format => match format["$ref"].as_str() {
                Some(pointer) => {
                    self.check_properties(self.document.pointer(&pointer[1..]).unwrap(), value)
                }
                None => self.check_properties(format, value),
            },
        }
    }

    fn check_properties(&self, table: &Value, text: &str) -> Result<(), String> {
        let default_key = table
            .as_object()
            .unwrap()
            .iter()
            .find(|(_, rule)| rule["default_key"] == 1);
        let mut values = Values::new();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            let pair = part
                .split_once('=')
                .or(default_key.map(|(key, _)| (key.as_str(), part)));
            let (key, value) = pair
                .filter(|(_, value)| !value.is_empty())
                .ok_or(format!("{part:?} is no pair"))?;
            let name = table[key]["alias"].as_str().unwrap_or(key);
            let value = match (table[name]["type"].as_str(), value) {
                (Some("boolean"), "on" | "yes" | "true") => "1",
                (Some("boolean"), "off" | "no" | "false") => "0",
                _ => value,
            };
            for (name, value) in table[key]["keyAlias"]
                .as_str()
                .map(|other| (other, key))
                .into_iter()
                .chain([(name, value)])
            {
                if values.insert(name.to_owned(), value.to_owned()).is_some() {
                    return Err(format!("{name} is there twice"));
                }
            }
        }
        self.check_all(table, &values)
    }

    /// The schema only names these formats. One that is not spelt out here is an error, never a
    /// pass.
    fn check_format(&self, name: &str, value: &str) -> Result<(), String> {
        if let Some(name) = name.strip_suffix("-list") {
            let mut items = value.split([',', ';', ' ']).filter(|item| !item.is_empty());
            return items.try_for_each(|item| self.check_format(name, item));
        }
        let (id, volume) = ("[a-zA-Z][a-zA-Z0-9_-]+", r"[a-zA-Z][\w.-]*[a-zA-Z0-9]:.+");
        let field = |pattern: &str| json!({"optional": 1, "pattern": pattern});
        let first = |pattern: &str| json!({"optional": 1, "pattern": pattern, "default_key": 1});
        let properties = |table: Value| self.check_properties(&table, value);
        let pattern = match name {
            "pve-vmid" => r"[1-9]\d{2,8}".to_owned(),
            "pve-node" => LABEL.to_owned(),
            "dns-name" => format!(r"({LABEL}\.)*{LABEL}"),
            "address" => format!(r"({LABEL}\.)*{LABEL}|[0-9a-fA-F:]+"),
            "pve-configid" => id.to_owned(),
            "pve-storage-id" => r"[a-zA-Z][\w.-]*[a-zA-Z0-9]".to_owned(),
            "pve-storage-content" => {
                "images|rootdir|vztmpl|iso|backup|snippets|import|none".to_owned()
            }
            "pve-task-status-type" => "(?i)ok|error|warning|unknown".to_owned(),
            "pve-bridge-id" | "pve-poolid" => r"[\w.-]+".to_owned(),
            "pve-tag" => r"[a-zA-Z0-9_][a-zA-Z0-9_+.-]*".to_owned(),
            "pve-ha-resource-id" => r"(vm|ct):\d+".to_owned(),
            "pve-ha-resource-or-vm-id" => r"((vm|ct):)?\d+".to_owned(),
            "pve-ha-node" | "pve-ha-group-node" => format!(r"{LABEL}(:\d+)?"),
            "pve-volume-id" => volume.to_owned(),
            "pve-volume-id-or-absolute-path" => format!("{volume}|/.+"),
            "pve-volume-id-or-qm-path" => format!("{volume}|/.+|none|cdrom"),
            "pve-hotplug-features" => {
                "[01]|((network|disk|cpu|memory|usb|cloudinit),?)+".to_owned()
            }
            "pve-startup-order" if value == "0" => {
                return Err("Perl takes 0 for no value".to_owned());
            }
            "pve-startup-order" => r"(((order|up|down)=)?\d+,?)+".to_owned(),
            "pve-sdn-zone-id" | "pve-sdn-vnet-id" => "[a-zA-Z][a-zA-Z0-9]{1,7}".to_owned(),
            "pve-sdn-subnet-id" => r"[0-9a-fA-F.:]+/\d+|[a-zA-Z0-9]+-[0-9a-fA-F.:]+-\d+".to_owned(),
            "ip" => format!("{IPV4}|[0-9a-fA-F:]+"),
            "disk-size" => r"\d+(\.\d+)?[KMGT]?".to_owned(),
            "mac-addr" => "[0-9a-fA-F][02468aceACE](:[0-9a-fA-F]{2}){5}".to_owned(),
            "urlencoded" => r"[a-zA-Z0-9%_.!~*'()-]*".to_owned(),
            "pve-qm-boot" => {
                return properties(
                    json!({"legacy": first("[acdn]{1,4}"), "order": field(r"([a-z]+\d+;?)+")}),
                );
            }
            "pve-vm-cpu-conf" => {
                let flags = field(r"([+-][\w.-]+;?)+");
                return properties(
                    json!({"cputype": first(r"[\w.-]+"), "flags": flags, "hidden": field("[01]")}),
                );
            }
            "pve-qm-ipconfig" => {
                let (ip, ip6) = (
                    field(&format!(r"dhcp|{IPV4}/\d\d?")),
                    field(r"dhcp|auto|[0-9a-fA-F:]+/\d+"),
                );
                return properties(
                    json!({"ip": ip, "gw": field(IPV4), "ip6": ip6, "gw6": field("[0-9a-fA-F:]+")}),
                );
            }
            "pve-qm-rng" => {
                let (source, number) = (first("/dev/(urandom|random|hwrng)"), field(r"\d+"));
                return properties(
                    json!({"source": source, "max_bytes": number, "period": number}),
                );
            }
            "pve-qm-smbios1" => {
                let (uuid, text) = (
                    field("[a-fA-F0-9]{8}(-[a-fA-F0-9]{4}){3}-[a-fA-F0-9]{12}"),
                    field("[A-Za-z0-9+/]+={0,2}"),
                );
                return properties(json!({"uuid": uuid, "serial": text, "base64": field("[01]")}));
            }
            "pve-qm-hostpci" => {
                let (host, flag) = (first("[0-9a-fA-F:.;]+"), field("[01]"));
                return properties(
                    json!({"host": host, "mapping": field(id), "pcie": flag, "rombar": flag, "x-vga": flag}),
                );
            }
            _ => return Err(format!("this check does not know the format {name}")),
        };
        self.matches(&pattern, value)
            .then_some(())
            .ok_or_else(|| format!("{value:?} is no {name}"))
    }

    fn matches(&self, perl: &str, value: &str) -> bool {
        let compile = || {
            let pattern = perl
                .replace("(?^:", "(?:")
                .replace("(?^i:", "(?i:")
                .replace("{,", "{0,");
            RegexBuilder::new(&format!("^(?:{pattern})$"))
                .unicode(false)
                .build()
                .unwrap()
        };
        self.patterns
            .lock()
            .unwrap()
            .entry(perl.to_owned())
            .or_insert_with(compile)
            .is_match(value.as_bytes())
    }
}

/// Whether a role on `/` passes one of the schema's checks. Those that only a handler makes are the
/// simulator's.
fn is_granted(check: &Value, role: &[&str]) -> bool {
    let Some([kind, rest @ ..]) = check.as_array().map(Vec::as_slice) else {
        return true;
    };
    match (kind.as_str(), rest) {
        (Some("and"), _) => rest.iter().all(|check| is_granted(check, role)),
        (Some("or"), _) => rest.iter().any(|check| is_granted(check, role)),
        (Some("perm"), [_, Value::Array(privileges), options @ ..]) => {
            let mut held = privileges
                .iter()
                .map(|privilege| role.contains(&privilege.as_str().unwrap()));
            if options.contains(&json!("any")) {
                held.any(|held| held)
            } else {
                held.all(|held| held)
            }
        }
        _ => false,
    }
}

fn request(method: &str, path: &str, key: &str, value: &str) -> Request {
    Request {
        method: method.into(),
        path: path.into(),
        parameters: [(key.into(), value.into())].into(),
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "interop"]
async fn a_build_that_the_simulator_accepts_is_valid_by_the_schema() {
    for pve in [Pve::V8, Pve::V9] {
        let rig = Rig::with(Settings {
            pve,
            ..Settings::default()
        });
        rig.manage(&["pve1", "pve2"]).await;
        let nic = "virtio=BC:24:11:00:00:01,bridge=k8s5001,firewall=on";
        let form = [
            ("net0", nic),
            ("scsi1", "ceph:8,ssd=1"),
            ("cpu", "host"),
            ("tags", "a;b"),
            ("boot", "order=scsi0"),
        ];
        rig.set(101, &form).await.data();
        rig.run("PUT", 101, "resize", &[("disk", "scsi0"), ("size", "20G")])
            .await;
        if pve == Pve::V9 {
            rig.add_rule("apart", "negative", "vm:101,vm:102")
                .await
                .data();
        }
        assert_valid(&rig.sim);
    }
}

#[test]
#[ignore = "interop"]
fn the_schema_check_finds_each_kind_of_mistake() {
    let (schema, config) = (Schema::of(Pve::V9), "/nodes/pve1/qemu/101/config");
    for (wrong, complaint) in [
        (
            request("GET", "/nodes/pve1/qemu/101/confg", "current", "1"),
            "no such path",
        ),
        (request("DELETE", config, "current", "1"), "no such method"),
        (
            request("GET", "/nodes/pve1/qemu/99/config", "current", "1"),
            "vmid",
        ),
        (
            request("POST", "/nodes/pve1/qemu/101/clone", "full", "1"),
            "newid is missing",
        ),
        (request("PUT", config, "net", "virtio"), "net is unknown"),
        (request("PUT", config, "onboot", "true"), "onboot"),
        (
            request("PUT", config, "net0", "bridge=vmbr0"),
            "model is missing",
        ),
        (request("PUT", config, "net0", "virtio,tag=5000"), "tag"),
        (
            request("PUT", config, "scsi0", "ceph:8,discard=1"),
            "discard",
        ),
        (request("PUT", config, "ipconfig0", "ip=127.1.1.1"), "ip"),
        (request("PUT", config, "force", "1"), "needs delete"),
    ] {
        assert!(
            schema
                .check(&wrong)
                .is_err_and(|why| why.contains(complaint)),
            "{wrong:?}"
        );
    }
}
