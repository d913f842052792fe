//! Builds the portal from its lock file. That happens in a copy, as a build may not write to its sources.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

const WEB: &str = "../../web";
/// Under `WEB`. npm wants the manifest of every workspace.
const SOURCES: [&str; 13] = [
    ".npmrc",
    "package.json",
    "package-lock.json",
    "client/package.json",
    "client/src",
    "portal/index.html",
    "portal/package.json",
    "portal/public",
    "portal/src",
    "portal/vite.config.ts",
    "tsconfig.json",
    "vite.shared.config.ts",
    "vscode/package.json",
];
/// Set to `require`, it makes a portal that cannot be built an error.
const VARIABLE: &str = "WEIRMQ_PORTAL";

fn main() -> Result<()> {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    println!("cargo::rerun-if-changed=missing.html");
    for source in SOURCES {
        println!("cargo::rerun-if-changed={WEB}/{source}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").context("cargo sets OUT_DIR")?);
    let files = out.join("files");
    let Err(error) = build(&out.join("web"), &files) else { return Ok(()) };
    if env::var_os(VARIABLE).is_some_and(|value| value == "require") {
        return Err(error);
    }
    println!("cargo::warning=building without the web portal. To get it, install Node.js 20.19 or later");
    println!("cargo::warning=with npm, and build again with {VARIABLE}=require. The cause:");
    for line in format!("{error:#}").lines().take(10) {
        println!("cargo::warning=  {line}");
    }
    remove(&files)?;
    fs::create_dir(&files)?;
    fs::copy("missing.html", files.join("index.html"))?;
    Ok(())
}

fn build(copy: &Path, files: &Path) -> Result<()> {
    for source in SOURCES {
        remove(&copy.join(source))?;
        for entry in WalkDir::new(Path::new(WEB).join(source)) {
            let entry = entry?;
            let to = copy.join(entry.path().strip_prefix(WEB)?);
            if entry.file_type().is_file() {
                fs::create_dir_all(to.with_file_name(""))?;
                fs::copy(entry.path(), to)?;
            }
        }
    }
    let lock = fs::read(copy.join("package-lock.json"))?;
    let installed = copy.join("node_modules/.installed");
    // `installed` holds the lock file of the last install, so that an unchanged one needs no new install.
    if fs::read(&installed).ok().as_ref() != Some(&lock) {
        run(npm(copy).args([
            "ci",
            "--omit=dev",
            "--ignore-scripts",
            "--workspace=portal",
            "--workspace=client",
        ]))?;
        fs::write(installed, lock)?;
    }
    run(npm(copy).args(["run", "build", "--workspace=portal", "--", "--emptyOutDir", "--outDir"]).arg(files))
}

fn npm(folder: &Path) -> Command {
    let mut command = Command::new("npm");
    command.current_dir(folder).env("NODE_ENV", "production");
    command
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output().context("cannot run npm")?;
    ensure!(output.status.success(), "npm has failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn remove(path: &Path) -> Result<()> {
    if path.is_dir() {
        fs::remove_dir_all(path)?;
    } else if path.exists() {
        fs::remove_file(path)?;
    }
    Ok(())
}
