//! Where the site comes from: a Git remote, a local repository or a working tree, and the age keys.
