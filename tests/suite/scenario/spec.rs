//! The site's files as people write them, and the mistakes that they make.

mod encrypted;
mod preview;
mod twins;

use proptest::prelude::{Strategy, any, prop};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use proptest::{prop_assert, prop_assert_eq, prop_oneof};
use secrecy::ExposeSecret;

use super::Lab;
use super::lab::CLUSTER;

#[tokio::test]
async fn each_mistake_names_its_place_and_its_cause() {
    let (frozen, mut said) = (Lab::empty().freezer()(), String::new());
    for (path, old, new) in [
        ("kedge.yaml", "format: 1", "format: 2"),
        ("kedge.yaml", "site: home", "site: My Home"),
        (
            "kedge.yaml",
            "https://127.1.0.1:8006",
            "http://127.1.0.1:8006",
        ),
        (
            "kedge.yaml",
            "{secret: proxmox.token}",
            "root@pam!kedge=in-the-clear",
        ),
        ("kedge.yaml", "proxmox.token}", "proxmox.tokn}"),
        (
            "kedge.yaml",
            "proxmox.token}",
            "proxmox.token, file: secrets/none.sops.yaml}",
        ),
        (CLUSTER, "proxmox: lab", "proxmox: labs"),
        (CLUSTER, "{file: talos/version}", "{file: ../version}"),
        (CLUSTER, "contract: v1.14", "contract: v1.15"),
        (CLUSTER, "talos/resolver.yaml", "talos/resolve.yaml"),
        (CLUSTER, "1.36.5", "1.30.1"),
        (CLUSTER, ", vip: 127.1.1.10", ""),
        (CLUSTER, "cores:", "croes:"),
        (CLUSTER, "cores: 2", "cores: 0"),
        (CLUSTER, "cores: 2", "cores: 2\n  cores: 4"),
        (CLUSTER, "  cores: 2", "\tcores: 2"),
        (CLUSTER, "cores: 2", "tags: [kedge-hold]"),
        (CLUSTER, "x86-64-v3", "kvm64"),
        (CLUSTER, "memory: 8192", "memory: 8"),
        (CLUSTER, "ha: true", "components: [cilium]"),
        (CLUSTER, "mode: enforce", "grace: 10"),
        (
            CLUSTER,
            "mode: enforce",
            "window: {start: '0 2 * * 6', duration: 0s}",
        ),
        (
            CLUSTER,
            "mode: enforce",
            "window: {start: '0 0 2 * * 6', duration: 1h}",
        ),
        (
            CLUSTER,
            "mode: enforce",
            "window: {start: '0 2 * * 6', duration: 1h, timezone: Paris}",
        ),
        (CLUSTER, "ip: 127.1.1.22", "ip: 127.1.1.21"),
        (CLUSTER, "ip: 127.1.1.22", "ip: 127.1.2.22"),
        (CLUSTER, "vmid: 5001022", "vmid: 5001021"),
        (
            CLUSTER,
            "role: worker, host: pve4",
            "role: node, host: pve4",
        ),
        (
            CLUSTER,
            "vmid: 5001022",
            "vmid: 5001022, config: talos/foreign.yaml",
        ),
    ] {
        let mut lab = frozen.thaw();
        if new.contains("foreign") {
            let other = Lab::empty().load().unwrap();
            lab.write(
                "talos/foreign.yaml",
                other.nodes().last().unwrap().config.text().expose_secret(),
            );
        }
        lab.change(path, old, new);
        said += &format!("{new:?}\n    {}\n", lab.load().expect_err(new));
    }
    insta::assert_snapshot!(said);
}

#[tokio::test]
async fn files_as_editors_save_them_give_the_same_configs() {
    let mut lab = Lab::empty();
    let digests = |lab: &Lab| {
        Vec::from_iter(
            lab.load()
                .unwrap()
                .nodes()
                .map(|node| node.config_digest.clone()),
        )
    };
    let (clean, files) = (digests(&lab), lab.files.clone());
    let habits: [fn(&str) -> String; 4] = [
        |text| format!("\u{feff}{text}"),
        |text| text.replace('\n', "\r\n"),
        |text| text.trim_end().to_owned(),
        |text| format!("{text}\n  \n"),
    ];
    for habit in habits {
        for (path, text) in files.iter() {
            lab.write(path, &habit(text));
        }
        assert_eq!(digests(&lab), clean);
    }
}

#[tokio::test]
async fn a_ready_made_config_of_the_same_bundle_is_taken() {
    let mut lab = Lab::empty();
    let last = |lab: &Lab| lab.load().unwrap().nodes().last().unwrap().config.clone();
    let generated = last(&lab);
    lab.write("talos/w2.yaml", generated.text().expose_secret());
    lab.change(CLUSTER, "[talos/resolver.yaml]", "[]");
    lab.change(
        CLUSTER,
        "patches: [talos/gpu.yaml]",
        "config: talos/w2.yaml",
    );
    assert_eq!(last(&lab), generated);
}

/// All that a site asks for, as far as it can be shown.
fn meaning(lab: &Lab) -> String {
    let desired = lab.load().unwrap();
    let nodes = desired
        .nodes()
        .map(|node| (&node.name, node.role, &node.vm, &node.config_digest));
    let versions = desired
        .clusters
        .values()
        .map(|it| (&it.talos, it.contract, &it.kubernetes));
    format!(
        "{:?}",
        (
            Vec::from_iter(nodes),
            Vec::from_iter(versions),
            &desired.proxmox["lab"].access.endpoints
        )
    )
}

#[tokio::test]
async fn values_as_people_type_them_mean_the_same() {
    let mut lab = Lab::empty_with(super::lab::on_talos("1.10.7"), Default::default());
    let (clean, frozen) = (meaning(&lab), lab.freezer()());
    for (path, old, new) in [
        (
            "talos/version",
            "v1.10.7",
            "# renovate: datasource=github-releases\n\n  1.10.7 # pinned\n",
        ),
        ("talos/version", "v1.10.7", "'v1.10.7'"),
        (CLUSTER, "contract: v1.10", "contract: 1.10"),
        (CLUSTER, "memory: 8192", "memory: 8GiB"),
        (CLUSTER, "memory: 8192", "memory: 8 gb"),
        (CLUSTER, "role: controlplane", "role: Control-Plane"),
        (
            CLUSTER,
            "cp1: {role: controlplane,",
            "cp1: {<<: &shared {role: controlplane, host: pve9},",
        ),
        (CLUSTER, "proxmox: lab", "---\nproxmox: lab"),
        ("kedge.yaml", "https://", ""),
        ("kedge.yaml", ":8006", ":8006/api2/json/"),
        ("kedge.yaml", ":8006", ":8006/#v1:0:18"),
    ] {
        let mut lab = frozen.thaw();
        lab.change(path, old, new);
        assert_eq!(meaning(&lab), clean, "{new}");
    }
    for stem in ["kedge", "clusters/demo"] {
        let text = lab.files.remove(&format!("{stem}.yaml")).unwrap();
        lab.write(&format!("{stem}.yml"), &text);
    }
    assert_eq!(meaning(&lab), clean);
}

#[tokio::test]
async fn a_switch_takes_the_words_of_yaml_and_of_proxmox() {
    let frozen = Lab::empty().freezer()();
    let with = |word: &str| {
        let mut lab = frozen.thaw();
        lab.change(CLUSTER, "cores:", &format!("onboot: {word}\n  cores:"));
        lab.change(CLUSTER, "ha: true", &format!("ha: {word}"));
        lab
    };
    let read = |word| {
        with(word)
            .load()
            .unwrap()
            .nodes()
            .next()
            .unwrap()
            .vm
            .clone()
            .map(|vm| (vm.settings, vm.ha))
            .unwrap()
    };
    let (on, off) = (read("true"), read("false"));
    assert!(on.0 != off.0 && on.1 && !off.1);
    for word in ["yes", "On", "TRUE", "'true'", "1"] {
        assert_eq!(read(word), on, "{word}");
    }
    for word in ["no", "Off", "FALSE", "'false'", "0"] {
        assert_eq!(read(word), off, "{word}");
    }
    for word in ["maybe", "2"] {
        let Err(problems) = with(word).load() else {
            panic!("{word} was taken")
        };
        assert_eq!(
            problems
                .to_string()
                .matches("expected true or false")
                .count(),
            2,
            "{problems}"
        );
    }
}

#[tokio::test]
async fn all_that_is_wrong_is_reported_at_once() {
    let mut lab = Lab::empty();
    lab.change(CLUSTER, "ip: 127.1.1.12", "ip: 127.1.1.11");
    lab.change(CLUSTER, "ip: 127.1.1.22", "ip: 127.1.2.22");
    lab.change(CLUSTER, "vmid: 5001013", "vmid: 5001011");
    lab.write(
        "talos/gpu.yaml",
        "<<<<<<< HEAD\nmachine: {}\n=======\ncluster: {}\n>>>>>>> other\n",
    );
    let second = Lab::with_nodes(Default::default(), 1).files[CLUSTER]
        .replace("127.1.1", "127.1.3")
        .replace("5001", "5003");
    let second = second
        .replace("cores:", "croes:")
        .replace("disk: 20", "disk: big")
        .replace("resolver.yaml", "gone.yaml");
    lab.write("clusters/second.yaml", &second);
    lab.write("clusters/third.yaml", "talos: {}\ntalos: {}\n");
    let bundle = kedge_base::yaml::to_text(&[Lab::empty().load().unwrap().clusters["demo"]
        .bundle
        .to_node()]);
    lab.write("secrets/demo.sops.yaml", &bundle);
    let problems = lab.load().unwrap_err().0;
    assert!(problems.iter().all(|problem| problem.file.is_some()));
    insta::assert_snapshot!(
        problems
            .iter()
            .map(|problem| format!("{problem}\n"))
            .collect::<String>()
    );
}

#[tokio::test]
async fn a_site_past_a_limit_is_refused_by_name() {
    let frozen = Lab::empty().freezer()();
    let pools = |count| {
        (0..count)
            .map(|pool| format!("  p{pool}: {{role: worker, replicas: 999}}\n"))
            .collect::<String>()
    };
    let aliases =
        (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1));
    for (addition, cause) in [
        (format!("pools:\n{}", pools(6)), "at most 5000 nodes"),
        (
            format!("policy2: {}{}", "[".repeat(200), "]".repeat(200)),
            "deeper than 100 levels",
        ),
        (
            format!("a0: &a0 text\n{}", aliases.collect::<String>()),
            "aliases that expand past 32 MiB",
        ),
    ] {
        let mut lab = frozen.thaw();
        lab.write(CLUSTER, &(lab.files[CLUSTER].clone() + &addition));
        assert!(
            lab.load().unwrap_err().to_string().contains(cause),
            "{cause}"
        );
    }
}

#[tokio::test]
async fn no_damage_to_any_file_of_a_site_panics() {
    const ODD: &str = "~ 0 -1 4294967296 18446744073709551615 1e400 .nan 0x 1.10 v 99999999999999999999.0.0 [] {} [[]] {a} \
        '' é ../.. / 255.255.255.255 0.0.0.0/0 ::/0 *a &a !!binary | > ${kedge: ENC[ 1TiB 9999999h \t \0";
    let mut lab = Lab::with_nodes(Default::default(), 2);
    super::components::declare(&mut lab);
    lab.share("sdn: {zones: {zone: {type: vlan, bridge: vmbr0}}, vnets: {vnet: {zone: zone, tag: 5}}}\nvms: {r: {storage: s, image: IMAGE}}");
    lab.policy("window: {start: '0 2 * * 6', duration: 3h}");
    lab.write(
        CLUSTER,
        &(lab.files[CLUSTER].clone()
            + "pools: {p: {role: worker, replicas: 1, addresses: 127.1.1.40-127.1.1.49, vmid: 700}}"),
    );
    let (words, clean) = (regex::Regex::new(r"[\w./+=-]+").unwrap(), lab.tree());
    lab.load().unwrap();
    let weight = |path: &&String| {
        if path.contains("cluster") || *path == "kedge.yaml" {
            8
        } else {
            1
        }
    };
    let paths: Vec<_> = lab
        .files
        .keys()
        .flat_map(|path| vec![path.clone(); weight(&path)])
        .collect();
    let text = prop_oneof![4 => prop::sample::select(Vec::from_iter(ODD.split(' '))).prop_map(String::from), 1 => "\\PC{0,6}"];
    let edits = prop::collection::vec(
        (
            prop::sample::select(paths),
            any::<prop::sample::Index>(),
            text,
        ),
        1..3,
    );
    let config = Config {
        cases: 1500,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&edits, |edits| {
        let mut tree = clean.clone();
        for (path, place, new) in edits {
            let (mut text, found) = (
                lab.files[&path].clone(),
                Vec::from_iter(words.find_iter(&lab.files[&path])),
            );
            text.replace_range(place.get(&found).range(), &new);
            tree.insert(path, text);
        }
        let problems = kedge_spec::load(&tree, &lab.keys).err().unwrap_or_default();
        prop_assert!(
            problems.0.iter().all(|problem| problem.file.is_some()),
            "{problems}"
        );
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn any_text_is_a_version_that_reads_back_or_none() {
    let config = Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(
        &"[ vV]{0,2}[0-9]{0,21}(\\.[0-9x]{0,21}){0,3}[-+a-z.é]{0,3}",
        |text| {
            if let Ok(version) = text.parse::<kedge_model::Version>() {
                prop_assert_eq!(version.to_string().parse(), Ok(version));
            }
            if let Ok(minor) = text.parse::<kedge_model::Minor>() {
                prop_assert!(minor.to_string().parse() == Ok(minor) && minor.next() >= minor);
            }
            Ok(())
        },
    );
    outcome.unwrap();
}

#[tokio::test]
async fn many_files_that_each_expand_within_the_limit_are_refused_together() {
    let mut lab = Lab::with_nodes(Default::default(), 1);
    let patch = format!(
        "machine: {{env: {{A: &a {}}}, certSANs: [{}]}}",
        "x".repeat(100_000),
        "*a,".repeat(300)
    );
    let paths = Vec::from_iter((0..12).map(|number| format!("talos/{number}.yaml")));
    for path in paths.iter() {
        lab.write(path, &patch);
    }
    lab.change(CLUSTER, "talos/resolver.yaml", &paths.join(", "));
    assert!(
        lab.load()
            .unwrap_err()
            .to_string()
            .contains("the site's YAML expands past 256 MiB")
    );
}
