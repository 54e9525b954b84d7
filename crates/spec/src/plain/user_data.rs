//! `userData`: a cloud-config or a script, filled in for one VM.

use std::collections::BTreeSet;

use zeroize::Zeroizing;

use super::variables::{Prints, Variables};
use super::{key_of, ssh_keys};
use crate::stray_secrets::OPENING;
use crate::{Source, format};
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Place};
use kedge_model::{UserData, VmSpec, digest, family};

const HEADER: &str = "#cloud-config";
/// The one key that cloud-init acts on at each boot, whatever the image.
const EACH_BOOT: &str = "bootcmd";
const MAX_BYTES: usize = 1 << 20;

pub struct Entry<'a> {
    pub vm: &'a format::Vm,
    pub guest: &'a VmSpec,
    /// The plain VMs of its Proxmox.
    pub all: &'a [VmSpec],
    pub source: &'a Source<'a>,
}

/// A file's text for one VM. In `once` and `each_boot`, prints stand for the secrets.
#[derive(Default)]
struct Filled {
    text: Zeroizing<String>,
    once: Zeroizing<String>,
    each_boot: Option<Zeroizing<String>>,
}

impl Entry<'_> {
    pub fn read(
        &self,
        prints: &mut Prints,
        warnings: &mut BTreeSet<Problem>,
    ) -> Result<Option<UserData>, Problem> {
        let Self {
            vm, guest, source, ..
        } = *self;
        let key = ["vms", key_of(guest), "userData"];
        let Some(path) = &vm.user_data else {
            return match vm.keep_iso {
                Some(_) => {
                    Err(source.problem(&[key[0], key[1], "keepIso"], "it has no `userData`"))
                }
                None => Ok(None),
            };
        };
        if let Some(option) = guest.settings.keys().find(|it| it.starts_with("ci")) {
            return Err(source.problem(
                &key,
                format!("it takes the place of Proxmox's cloud-init drive, and so of `{option}`"),
            ));
        }
        let data = source.follow(&key, path, |path| self.of_file(path, prints))?;
        let must_go = data.has_secret && !data.may_stay;
        if must_go && !guest.expects_agent() {
            let problem = source.problem(
                &key,
                "it holds a secret, and nothing would tell kedge when to take its ISO off the host",
            );
            return Err(problem.hint("set `agent: true`, and have the data install and start qemu-guest-agent; or set `keepIso: true`"));
        }
        if must_go && data.each_boot.is_some() {
            let problem = source.problem(
                &key,
                "its ISO is removed, and without it cloud-init runs no `bootcmd` at later boots",
            );
            warnings.insert(problem.hint("write a systemd unit instead"));
        }
        let mut addresses = guest
            .settings
            .iter()
            .filter(|(key, _)| family(key) == "ipconfig")
            .peekable();
        if addresses.peek().is_some()
            && vm.dns.is_empty()
            && addresses.all(|(_, it)| !it.to_string().contains("dhcp"))
        {
            let problem = source.problem(&key, "the VM has fixed addresses, and no name server");
            warnings.insert(problem.hint(
                "give it `dns`; unlike Proxmox's own drive, kedge does not pass the host's on",
            ));
        }
        Ok(Some(data))
    }

    fn of_file(&self, path: &str, prints: &mut Prints) -> Result<UserData, Problem> {
        let Self {
            vm,
            guest,
            all,
            source,
        } = *self;
        let files = source.files;
        files.note_filled(path, &[]);
        let is_encrypted = files.is_encrypted(path);
        let mut variables = Variables {
            files,
            guest,
            all,
            is_encrypted,
            has_secret: is_encrypted,
        };
        let is_yaml = path.ends_with(".yaml") || path.ends_with(".yml");
        let filled = match files.text(path)? {
            // sops may have moved or dropped the header, which is a comment.
            Some(text) => fill(&text, is_encrypted && is_yaml, &mut variables, prints),
            None => Ok(Filled::default()),
        };
        let filled = filled.map_err(|problem| match problem.file {
            Some(_) => problem,
            None => problem.in_file(path),
        })?;
        let mut hidden = |text: &str| {
            if is_encrypted {
                prints.get(text)
            } else {
                text.to_owned()
            }
        };
        let user = vm.user.as_ref().map(|user| user.0.clone());
        let ssh_keys = ssh_keys(vm).unwrap_or_default();
        let once = [
            hidden(&filled.once),
            user.clone().unwrap_or_default(),
            ssh_keys.join("\n"),
        ];
        Ok(UserData {
            text: filled.text.as_str().into(),
            once: digest(once),
            each_boot: filled.each_boot.map(|text| digest([hidden(&text)])),
            user,
            ssh_keys: ssh_keys.into_iter().map(String::from).collect(),
            has_secret: variables.has_secret,
            may_stay: vm.keep_iso == Some(true),
        })
    }
}

fn fill(
    text: &str,
    is_yaml: bool,
    variables: &mut Variables,
    prints: &mut Prints,
) -> Result<Filled, Problem> {
    let too_large = || Problem::new(format!("user data may have up to {} MiB", MAX_BYTES >> 20));
    if text.len() > MAX_BYTES {
        return Err(too_large());
    }
    let first_line = text
        .trim_start()
        .lines()
        .next()
        .unwrap_or_default()
        .trim_end();
    let filled = if first_line.starts_with("#!") {
        script(text, variables, prints)?
    } else if is_yaml || first_line.eq_ignore_ascii_case(HEADER) {
        cloud_config(text, variables, prints)?
    } else {
        let problem = Problem::new(format!("user data must begin with `{HEADER}` or `#!`"));
        return Err(problem.hint("cloud-init ignores a file without a header; kedge takes no archives, includes or Jinja templates"));
    };
    if filled.text.len() > MAX_BYTES {
        return Err(too_large());
    }
    Ok(filled)
}

fn script(text: &str, variables: &mut Variables, prints: &mut Prints) -> Result<Filled, Problem> {
    let mut filled = Filled::default();
    let lines = (1..)
        .zip(text.lines())
        .skip_while(|(_, line)| line.trim().is_empty());
    for (number, line) in lines {
        let line = if filled.text.is_empty() {
            line.trim_start()
        } else {
            line
        };
        for (out, prints) in [
            (&mut filled.text, None),
            (&mut filled.once, Some(&mut *prints)),
        ] {
            let changed = variables
                .fill(line, true, prints)
                .map_err(|problem| problem.at_line(number))?;
            out.push_str(changed.as_ref().map_or(line, |it| it));
            out.push('\n');
        }
    }
    Ok(filled)
}

fn cloud_config(
    text: &str,
    variables: &mut Variables,
    prints: &mut Prints,
) -> Result<Filled, Problem> {
    let document = yaml::single_document(yaml::documents(text)?)?;
    if document.is_null() {
        return Ok(Filled {
            text: format!("{HEADER}\n{{}}\n").into(),
            ..Filled::default()
        });
    }
    if document.as_map().is_none() {
        return Err(Problem::new("a cloud-config must be a map").at_line(document.line));
    }
    for key in ["runcmd", EACH_BOOT, "write_files", "packages"] {
        if let Some(node) = document
            .get(key)
            .filter(|it| it.as_list().is_none() && !it.is_null())
        {
            return Err(Problem::new(format!("`{key}` must be a list")).at_line(node.line));
        }
    }
    for command in ["runcmd", EACH_BOOT]
        .iter()
        .flat_map(|key| document.get(key)?.as_list())
        .flatten()
    {
        if command.as_map().is_some() {
            let problem = Problem::new(
                "a command has `: ` in it, which makes it a map, and cloud-init would then run none",
            );
            return Err(problem.at_line(command.line).hint("put it in quotes"));
        }
    }
    let mut entries = |mut prints: Option<&mut Prints>| {
        yaml::rewritten(text, &mut |place: &Place, text: &str| {
            if place.is_key && text.contains(OPENING) {
                return Err(Problem::new("a variable can only be used in a value"));
            }
            let is_command = ["runcmd", EACH_BOOT].contains(&place.entry) && place.depth == 2;
            variables.fill(text, is_command, prints.as_deref_mut())
        })
    };
    let mut filled = Filled {
        text: format!("{HEADER}\n").into(),
        ..Filled::default()
    };
    for (_, line) in entries(None)? {
        filled.text.push_str(&line);
    }
    let mut printed = entries(Some(prints))?;
    printed.sort_by(|a, b| a.0.cmp(&b.0));
    for (key, line) in printed {
        if key == EACH_BOOT {
            filled.each_boot = Some(line);
        } else {
            filled.once.push_str(&line);
        }
    }
    Ok(filled)
}
