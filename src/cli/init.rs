//! `kedge init`

use std::fmt::Display;
use std::io::IsTerminal;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;
use ipnet::Ipv4Net;
use secrecy::{ExposeSecret, SecretString};

use super::{Global, Outcome, draft, secret};
use crate::clock::Clock;
use crate::model::Version;
use crate::onboard::init::{self, Cluster, Proxmox, Site};
use crate::problem::Problem;
use crate::sops::{self, Keys};
use crate::spec::Label;
use crate::{source, spec};

#[derive(Args)]
pub struct Arguments {
    /// The site's name, which goes into kedge's marks [default: home]
    #[arg(long, value_name = "NAME")]
    site: Option<String>,
    /// A Proxmox host; may be repeated
    #[arg(long, value_name = "URL")]
    endpoint: Vec<String>,
    /// A file with the API token, as user@realm!name=value [default: standard input, or a hidden prompt]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A copy of /etc/pve/pve-root-ca.pem [default: the system's roots]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// In place of --ca: the SHA-256 of a host's certificate; may be repeated
    #[arg(long, value_name = "HEX", conflicts_with = "ca")]
    fingerprint: Vec<String>,
    /// An Image Factory other than the public one
    #[arg(long, value_name = "URL")]
    image_factory: Option<String>,
    /// Stop at kedge.yaml and the token, as `kedge adopt` needs
    #[arg(long, conflicts_with = "ClusterArguments")]
    no_cluster: bool,
    #[command(flatten)]
    cluster: ClusterArguments,
}

#[derive(Args)]
struct ClusterArguments {
    /// The cluster's name [default: main]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The nodes' network, as in 192.0.2.0/24
    #[arg(long, value_name = "PREFIX")]
    subnet: Option<Ipv4Net>,
    /// Its gateway [default: its first address]
    #[arg(long, value_name = "ADDRESS")]
    gateway: Option<Ipv4Addr>,
    /// The Kubernetes API's address; the nodes take those after it [default: the tenth]
    #[arg(long, value_name = "ADDRESS")]
    vip: Option<Ipv4Addr>,
    /// The bridge or VNet of that network [default: vmbr0]
    #[arg(long, value_name = "NAME")]
    bridge: Option<String>,
    /// The storage for the nodes' disks [default: local-lvm]
    #[arg(long, value_name = "NAME")]
    storage: Option<String>,
    /// How many control planes [default: 3]
    #[arg(long, value_name = "N")]
    control_planes: Option<u8>,
    /// How many workers [default: 2]
    #[arg(long, value_name = "N")]
    workers: Option<u8>,
    /// Put the VMs under Proxmox HA, which needs shared storage
    #[arg(long)]
    ha: bool,
    /// The Talos version
    #[arg(long, value_name = "VERSION", default_value = init::TALOS)]
    talos: Version,
    /// The Kubernetes version
    #[arg(long, value_name = "VERSION", default_value = init::KUBERNETES)]
    kubernetes: Version,
    /// Where Cilium's chart comes from
    #[arg(long, value_name = "URL", default_value = init::CILIUM_REPOSITORY)]
    cilium_repository: String,
}

pub fn run(arguments: Arguments, global: &Global) -> Outcome {
    let directory = &global.directory;
    let cannot = |error| Problem::new(format!("cannot be made: {error}")).in_file(directory.display());
    std::fs::create_dir_all(directory).map_err(cannot)?;
    let tree = source::working_tree(directory)?;
    if spec::is_site(&tree) {
        return Err(Problem::new("there is a kedge.yaml here already, and kedge overwrites nothing").into());
    }
    let site = Interview { is_live: std::io::stdin().is_terminal() && !global.json }.site(arguments)?;
    let place = source::place_for_first_key()?;
    let new_key = place.as_ref().map(|_| sops::generate_key().0);
    let keys = new_key.as_ref().map_or_else(source::find_keys, |key| Keys::parse(key.expose_secret()))?;
    let mut finished = draft::finish(init::draft(&site, &tree, Clock::System.now())?, &tree, &keys, global)?;
    if let Some((place, key)) = place.zip(new_key) {
        source::store_key(&place, &key)?;
        let note = Problem::new(format!("made an age key at {}", place.display()));
        finished.notes.push(note.hint("keep a copy elsewhere: nothing else opens the site's secrets"));
    }
    source::ensure_repository(directory)?;
    let next = if site.cluster.is_some() {
        "run `kedge doctor`, then `kedge apply`"
    } else {
        "run `kedge doctor`, then `kedge adopt`"
    };
    draft::write(finished, next, global)
}

/// Asks for what no flag gave, or without a terminal takes the default.
struct Interview {
    is_live: bool,
}

impl Interview {
    fn ask<T: FromStr<Err: Display>>(
        &self,
        given: Option<T>,
        flag: &str,
        question: &str,
        default: Option<&str>,
    ) -> Result<T, Problem> {
        let missing = || Problem::new(format!("{flag} is needed")).hint("give it, or run `kedge init` in a terminal");
        if let Some(value) = given {
            return Ok(value);
        }
        loop {
            let mut typed = String::new();
            if self.is_live {
                eprint!(
                    "{question}{}: ",
                    default.filter(|it| !it.is_empty()).map_or(String::new(), |it| format!(" [{it}]"))
                );
                typed = std::io::stdin().lines().next().and_then(Result::ok).ok_or_else(missing)?;
            }
            match Some(typed.trim()).filter(|typed| !typed.is_empty()).or(default).map(str::parse) {
                Some(Ok(value)) => return Ok(value),
                _ if !self.is_live => return Err(missing()),
                Some(Err(why)) => eprintln!("  {why}"),
                None => {}
            }
        }
    }

    fn name(&self, given: Option<String>, flag: &str, question: &str, default: &str) -> Result<String, Problem> {
        let given = given.map(Label::try_from).transpose().map_err(|rule| Problem::new(format!("{flag}: {rule}")))?;
        Ok(self.ask(given, flag, question, Some(default))?.0)
    }

    fn site(&self, arguments: Arguments) -> Result<Site, Problem> {
        let Arguments { site, endpoint, token_file, ca, fingerprint, image_factory, no_cluster, cluster } = arguments;
        let name = self.name(site, "--site", "A name for this site", init::SITE)?;
        let given = (!endpoint.is_empty()).then(|| endpoint.join(" "));
        let endpoints: String =
            self.ask(given, "--endpoint", "Proxmox hosts, such as pve1.lab.example", no_cluster.then_some(""))?;
        let endpoints: Vec<_> = endpoints.split([' ', ',']).filter(|it| !it.is_empty()).map(String::from).collect();
        let proxmox = (!endpoints.is_empty()).then(|| {
            let token = match token_file {
                Some(file) => source::read_secret(&file)?,
                None => SecretString::from(secret::read_value("the API token, as user@realm!name=value")?.text()),
            };
            let question = "A copy of /etc/pve/pve-root-ca.pem (nothing for the system's roots)";
            let ca: PathBuf =
                self.ask(ca.or((!fingerprint.is_empty()).then(PathBuf::new)), "--ca", question, Some(""))?;
            let ca = (!ca.as_os_str().is_empty()).then(|| source::read_text(&ca)).transpose()?;
            Ok::<_, Problem>(Proxmox { endpoints, token, ca: ca.map(|pem| pem.to_string()), fingerprints: fingerprint })
        });
        let proxmox = proxmox.transpose()?;
        Ok(Site { name, image_factory, proxmox, cluster: (!no_cluster).then(|| self.cluster(cluster)).transpose()? })
    }

    fn cluster(&self, given: ClusterArguments) -> Result<Cluster, Problem> {
        let name = self.name(given.cluster, "--cluster", "A name for the cluster", "main")?;
        let subnet = self.ask(given.subnet, "--subnet", "The nodes' network, such as 192.0.2.0/24", None)?.trunc();
        let [first, tenth] = [0, 9].map(|index| subnet.hosts().nth(index).map(|address| address.to_string()));
        Ok(Cluster {
            name,
            subnet,
            gateway: self.ask(given.gateway, "--gateway", "Its gateway", first.as_deref())?,
            vip: self.ask(
                given.vip,
                "--vip",
                "A free address for Kubernetes; the nodes take the next",
                tenth.as_deref(),
            )?,
            bridge: self.ask(given.bridge, "--bridge", "Its bridge or VNet", Some("vmbr0"))?,
            storage: self.ask(given.storage, "--storage", "The storage for the disks", Some("local-lvm"))?,
            control_planes: self.ask(given.control_planes, "--control-planes", "Control planes", Some("3"))?,
            workers: self.ask(given.workers, "--workers", "Workers", Some("2"))?,
            has_ha: given.ha,
            talos: given.talos,
            kubernetes: given.kubernetes,
            cilium_repository: given.cilium_repository,
        })
    }
}
