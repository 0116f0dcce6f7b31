//! Progress bars. They go to standard error, and only if it is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use verbatim_checkpoint::Download;
use verbatim_program::{Matrix, Program};

fn bar(message: String, total: u64, counts: &str) -> ProgressBar {
    let template = format!("{{msg}} [{{bar:30}}] {counts} {{eta}}");
    let style = ProgressStyle::with_template(&template).expect("the template is valid").progress_chars("=> ");
    ProgressBar::new(total).with_style(style).with_message(message).with_finish(ProgressFinish::AndClear)
}

fn bytes(message: String, total: u64) -> ProgressBar {
    bar(message, total, "{bytes}/{total_bytes} {bytes_per_sec}")
}

pub fn items(message: &str, total: usize) -> ProgressBar {
    bar(message.to_owned(), total as u64, "{pos}/{len}")
}

pub fn stored_bytes(program: &Program) -> usize {
    program.matrices().into_iter().map(Matrix::stored_bytes).sum()
}

/// Runs `work` under a bar that counts the matrices of `programs`.
pub fn over_matrices<T>(message: &str, programs: &[&Program], work: impl FnOnce(verbatim_program::Progress) -> T) -> T {
    over_bytes(message, programs.iter().map(|program| stored_bytes(program)).sum(), work)
}

pub fn over_bytes<T>(message: &str, total: usize, work: impl FnOnce(verbatim_program::Progress) -> T) -> T {
    let bar = bytes(message.to_owned(), total as u64);
    work(&|done| {
        bar.inc(done as u64);
        // Log lines may follow before `work` returns.
        if Some(bar.position()) >= bar.length() {
            bar.finish_and_clear();
        }
    })
}

/// A bar for each file while it is checked or fetched, and a log line for each that is fetched.
pub fn downloads() -> impl FnMut(Download) {
    let mut current: Option<(String, bool, ProgressBar)> = None;
    move |Download { file, done, total, is_fetched }| {
        current.take_if(|(name, was_fetched, _)| name != file || *was_fetched != is_fetched);
        let (.., bar) = current.get_or_insert_with(|| {
            let shown = file.escape_debug();
            if is_fetched {
                tracing::info!("fetching {shown} ({})", indicatif::HumanBytes(total));
            }
            let message = if is_fetched { shown.to_string() } else { format!("checking {shown}") };
            (file.to_owned(), is_fetched, bytes(message, total).with_position(done))
        });
        bar.set_position(done);
    }
}
