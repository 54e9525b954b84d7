//! Working trees and local repositories. Remotes and signatures are under `interop`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::FutureExt;
use kedge::source::{Revision, Source, SourceConfig, commit_all, working_tree};
use kedge_model::Tree;
use serde_json::{Value, json};

struct Site(tempfile::TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn write(&self, file: &str, content: &str) {
        let path = self.path("site").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn commit(&self, content: &str) -> String {
        self.write("kedge.yaml", content);
        commit_all(&self.path("site"), content).unwrap()
    }

    fn source(&self, mut settings: Value) -> Source {
        settings["url"] = settings.get("url").cloned().unwrap_or(json!("site"));
        let mut config: SourceConfig = serde_json::from_value(settings).unwrap();
        config.resolve_paths(self.0.path());
        Source::with_program(
            config,
            &self.path("state"),
            env!("CARGO_BIN_EXE_kedge").as_ref(),
        )
        .unwrap()
    }

    fn packs(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(self.path("state/source.git/objects/pack"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        files
            .filter(|path| path.extension() == Some("pack".as_ref()))
            .collect()
    }
}

fn content(tree: &Tree, path: &str) -> String {
    match &tree.files[path] {
        Ok(bytes) => String::from_utf8(bytes.to_vec()).unwrap(),
        Err(problem) => problem.headline(),
    }
}

#[tokio::test]
async fn a_fetch_gives_the_commit_and_not_the_working_tree() {
    let site = Site::new();
    site.write("gone.yaml", "soon");
    site.commit("one");
    let source = site.source(json!({}));
    assert!(
        source
            .fetch()
            .await
            .unwrap()
            .tree
            .files
            .contains_key("gone.yaml")
    );
    fs::remove_file(site.path("site/gone.yaml")).unwrap();
    let head = site.commit("two\u{1b}[2J\nwrapped\n\nbody");
    site.write("uncommitted.yaml", "not yet");
    let Revision {
        commit,
        summary,
        tree,
        ..
    } = source.fetch().await.unwrap();
    assert_eq!((commit, summary.as_str()), (head, "two [2J wrapped"));
    assert_eq!(Vec::from_iter(tree.files.keys()), ["kedge.yaml"]);
}

#[tokio::test]
async fn a_missing_repository_branch_or_folder_is_named_and_recovers() {
    let site = Site::new();
    let source = site.source(json!({"path": "./sites/home/"}));
    let refusal = async |source: &Source| source.fetch().await.unwrap_err().problem.message;
    assert!(refusal(&source).await.starts_with("cannot fetch"));
    git2::Repository::init_opts(
        site.path("site"),
        git2::RepositoryInitOptions::new().initial_head("main"),
    )
    .unwrap();
    assert!(refusal(&source).await.ends_with("has no branch `main`"));
    site.commit("one");
    assert!(refusal(&source).await.ends_with("has no folder sites/home"));
    site.write("sites/home/kedge.yaml", "inner");
    site.commit("two");
    assert_eq!(
        content(&source.fetch().await.unwrap().tree, "kedge.yaml"),
        "inner"
    );
    assert!(
        refusal(&site.source(json!({"branch": "prod"})))
            .await
            .ends_with("has no branch `prod`")
    );
}

#[tokio::test]
async fn an_earlier_commit_is_read_after_a_restart_with_the_remote_gone() {
    let site = Site::new();
    let good = site.commit("good");
    site.commit("bad");
    site.source(json!({})).fetch().await.unwrap();
    fs::remove_dir_all(site.path("site")).unwrap();
    let source = site.source(json!({}));
    source.fetch().await.unwrap_err();
    assert_eq!(
        content(&source.at(&good).await.unwrap().tree, "kedge.yaml"),
        "good"
    );
    assert!(
        source
            .at(&"1".repeat(40))
            .await
            .unwrap_err()
            .message
            .contains("local clone")
    );
    assert!(
        source
            .at("main")
            .await
            .unwrap_err()
            .message
            .contains("not a full commit id")
    );
}

#[tokio::test]
async fn a_damaged_clone_is_made_again() {
    let site = Site::new();
    site.commit("first");
    let source = site.source(json!({}));
    let overwrite = |path: PathBuf| {
        let _ = fs::remove_file(&path);
        fs::write(path, "damaged").unwrap();
    };
    let damages: [&dyn Fn(); 6] = [
        &|| site.packs().into_iter().for_each(overwrite),
        &|| {
            site.packs()
                .into_iter()
                .for_each(|pack| overwrite(pack.with_extension("idx")))
        },
        &|| overwrite(site.path("state/source.git/refs/remotes/origin/site.lock")),
        &|| overwrite(site.path("state/source.git/refs/remotes/origin/site")),
        &|| fs::write(site.path("state/source.git/config"), "[damaged").unwrap(),
        &|| fs::remove_dir_all(site.path("state/source.git/objects")).unwrap(),
    ];
    for (round, damage) in damages.iter().enumerate() {
        let old = source.fetch().await.unwrap().commit;
        damage();
        let new = site.commit(&round.to_string());
        assert_eq!(source.fetch().await.unwrap().commit, new, "{round}");
        assert!(source.descends(&new, &old).await.unwrap(), "{round}");
        assert_eq!(fs::read_dir(site.path("state")).unwrap().count(), 1);
    }
}

#[tokio::test]
async fn rewritten_history_does_not_descend_and_outlives_repacking() {
    let site = Site::new();
    let source = site.source(json!({}));
    let (first, second) = (site.commit("first"), site.commit("second"));
    source.fetch().await.unwrap();
    assert!(
        source.descends(&second, &first).await.unwrap()
            && source.descends(&second, &second).await.unwrap()
    );
    assert!(!source.descends(&first, &second).await.unwrap());
    fs::remove_dir_all(site.path("site")).unwrap();
    for round in 0..55 {
        let rewritten = site.commit(&round.to_string());
        assert_eq!(source.fetch().await.unwrap().commit, rewritten);
        assert!(!source.descends(&rewritten, &second).await.unwrap());
    }
    assert!(site.packs().len() < 10);
    assert_eq!(source.at(&second).await.unwrap().summary, "second");
    assert!(!source.descends(&second, &"1".repeat(40)).await.unwrap());
}

#[tokio::test]
async fn a_local_commit_is_noticed_without_polling() {
    let site = Site::new();
    site.commit("one");
    let source = site.source(json!({"poll": "1d"}));
    source.fetch().await.unwrap();
    source.fetch().await.unwrap();
    assert!(
        source.changed().now_or_never().is_none(),
        "fetching is not a change"
    );
    let head = site.commit("two");
    tokio::time::timeout(Duration::from_secs(60), source.changed())
        .await
        .unwrap();
    assert_eq!(source.fetch().await.unwrap().commit, head);
}

#[tokio::test(start_paused = true)]
async fn cancelling_the_wait_does_not_delay_the_poll() {
    let site = Site::new();
    let source = site.source(json!({"poll": "60s"}));
    let mut polls = 0;
    for _ in 0..20 {
        polls += usize::from(
            tokio::time::timeout(Duration::from_secs(25), source.changed())
                .await
                .is_ok(),
        );
    }
    assert_eq!(polls, 6);
}

/// Waits until the client's end is closed.
async fn await_hang_up(mut stream: tokio::net::TcpStream) {
    let mut sink = tokio::io::sink();
    let closed = tokio::time::timeout(
        Duration::from_secs(60),
        tokio::io::copy(&mut stream, &mut sink),
    )
    .await;
    assert!(closed.is_ok(), "the socket stays open");
}

#[tokio::test]
async fn a_fetch_that_times_out_closes_its_socket() {
    for scheme in ["http://", "https://", "ssh://git@", "git://"] {
        let (site, silent) = (
            Site::new(),
            tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
        );
        let url = format!("{scheme}{}/site.git", silent.local_addr().unwrap());
        let source = site.source(json!({"url": url, "timeout": "1h"}));
        // The second can connect only once the first has given up its thread.
        for _ in 0..2 {
            let mut fetch = std::pin::pin!(source.fetch());
            let (stream, _) = tokio::select! {
                accepted = silent.accept() => accepted.unwrap(),
                early = &mut fetch => panic!("{scheme}: {early:?}"),
            };
            tokio::time::pause();
            tokio::time::advance(Duration::from_secs(3601)).await;
            tokio::time::resume();
            assert_eq!(
                fetch.await.unwrap_err().problem.message,
                format!("cannot fetch {url}: timed out after 1h")
            );
            await_hang_up(stream).await;
        }
    }
}

#[tokio::test]
async fn a_fetch_ends_with_a_daemon_that_is_killed() {
    let (site, silent) = (
        Site::new(),
        tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let source = format!(
        "source: {{url: 'http://{}/site.git', timeout: 1h}}",
        silent.local_addr().unwrap()
    );
    fs::write(
        site.path("config.yaml"),
        format!("{source}\nstateDir: state\nlisten: off\n"),
    )
    .unwrap();
    let mut command = tokio::process::Command::from(crate::support::programs::kedge(site.0.path()));
    let mut daemon = command
        .args(["run", "--config", "config.yaml"])
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let (stream, _) = tokio::select! {
        accepted = silent.accept() => accepted.unwrap(),
        status = daemon.wait() => panic!("the daemon ended: {status:?}"),
    };
    daemon.kill().await.unwrap();
    await_hang_up(stream).await;
}

#[tokio::test]
async fn links_and_large_files_read_the_same_from_disk_and_from_git() {
    let site = Site::new();
    site.write("talos/version", "1.14.0");
    site.write("large", &"x".repeat((16 << 20) + 1));
    fs::write(site.path("outside"), "private").unwrap();
    let outside = site.path("outside").display().to_string();
    let links = [
        ("file", "folder/version"),
        ("folder", "talos"),
        ("up", "../outside"),
        ("absolute", &outside),
    ];
    for (name, target) in links.into_iter().chain([
        ("loop", "loop"),
        ("dangling", "nothing"),
        ("git", ".git/HEAD"),
    ]) {
        symlink(target, site.path("site").join(name)).unwrap();
    }
    site.commit("one");
    let tree = working_tree(&site.path("site")).unwrap();
    assert_eq!(tree, *site.source(json!({})).fetch().await.unwrap().tree);
    assert_eq!(
        Vec::from_iter(tree.files.keys().map(|path| content(&tree, path))),
        [
            "absolute: is a link that leaves the site",
            "dangling: is a link to nothing",
            "1.14.0",
            "1.14.0",
            "git: is a link to nothing",
            "one",
            "large: is larger than the limit of 16 MiB",
            "loop: is a link that loops or is too long",
            "1.14.0",
            "up: is a link that leaves the site",
        ]
    );
}

#[tokio::test]
async fn a_small_commit_that_expands_to_a_huge_tree_is_refused() {
    let site = Site::new();
    let repository = git2::Repository::init_bare(site.path("site")).unwrap();
    let mut tree = repository.treebuilder(None).unwrap().write().unwrap();
    for _ in 0..12 {
        let mut builder = repository.treebuilder(None).unwrap();
        (0..10).for_each(|name| drop(builder.insert(name.to_string(), tree, 0o040000).unwrap()));
        tree = builder.write().unwrap();
    }
    let (author, tree) = (
        git2::Signature::now("test", "test@localhost").unwrap(),
        repository.find_tree(tree).unwrap(),
    );
    repository
        .commit(
            Some("refs/heads/main"),
            &author,
            &author,
            "wide",
            &tree,
            &[],
        )
        .unwrap();
    assert!(
        site.source(json!({}))
            .fetch()
            .await
            .unwrap_err()
            .problem
            .message
            .contains("more than 50000 files")
    );
}

#[test]
fn bad_settings_are_refused_without_quoting_a_token() {
    let cases = [
        (
            "url: https://git:hunter2@127.0.0.1/site.git",
            "holds credentials",
        ),
        (
            "url: https://hunter2@127.0.0.1/site.git",
            "holds credentials",
        ),
        ("url: http://git.invalid/site.git", "no encryption"),
        ("url: ftp://127.0.0.1/site.git", "not a Git address"),
        ("{url: site, branch: 'a b'}", "not a branch name"),
        ("{url: site, path: ../other}", "cannot leave"),
        ("{url: site, poll: 0s}", "above zero"),
        ("{url: site, pol: 1m}", "pol"),
        (
            "{url: 'git@127.0.0.1:site', tokenFile: token}",
            "only to an HTTPS URL",
        ),
        ("url: site\nallowedSigners:\n", "names no file"),
    ];
    for (text, cause) in cases {
        let config =
            kedge_base::yaml::typed::<SourceConfig>(&kedge_base::yaml::documents(text).unwrap()[0]);
        let problem = config
            .and_then(|config| Source::new(config, Path::new("unused")))
            .err()
            .expect(text)
            .to_string();
        assert!(
            problem.contains(cause) && !problem.contains("hunter2"),
            "{text}: {problem}"
        );
    }
}
