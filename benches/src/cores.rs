//! Keeping the whole process to a few of the host's cores for a while, as a busy training host would.

pub use system::confine;

#[cfg(target_os = "linux")]
mod system {
    use anyhow::{Result, ensure};
    use rustix::{
        io::Errno,
        thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity},
    };

    /// Gives the process back its cores when it is dropped.
    pub struct Confined(CpuSet);

    /// Keeps every thread to the first `count` of the cores that the process has.
    pub fn confine(count: usize) -> Result<Confined> {
        let (all, mut few) = (sched_getaffinity(None)?, CpuSet::new());
        (0..CpuSet::MAX_CPU).filter(|&core| all.is_set(core)).take(count).for_each(|core| few.set(core));
        ensure!(few.count() as usize == count, "the case is for {count} cores, and this process has {}", few.count());
        set_all_threads(&few).map(|()| Confined(all))
    }

    fn set_all_threads(cores: &CpuSet) -> Result<()> {
        for thread in std::fs::read_dir("/proc/self/task")? {
            match sched_setaffinity(Pid::from_raw(thread?.file_name().to_string_lossy().parse()?), cores) {
                // The thread has ended since it was listed.
                Err(Errno::SRCH) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    impl Drop for Confined {
        fn drop(&mut self) {
            set_all_threads(&self.0).expect("later cases would be timed on too few cores");
        }
    }

    #[test]
    fn other_threads_are_confined_and_set_free() {
        let cores = || std::thread::available_parallelism().unwrap().get();
        let ((ask, asked), (answer, answered)) = (std::sync::mpsc::channel(), std::sync::mpsc::channel());
        std::thread::spawn(move || asked.iter().try_for_each(|()| answer.send(cores())));
        let (of_other, before) = (|| ask.send(()).map(|()| answered.recv().unwrap()).unwrap(), cores());
        let confined = confine(1).unwrap();
        assert_eq!(of_other(), 1);
        drop(confined);
        assert_eq!(of_other(), before);
        assert!(confine(CpuSet::MAX_CPU + 1).is_err());
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn confine(_: usize) -> anyhow::Result<()> {
        anyhow::bail!("only Linux can keep a running process to some cores")
    }
}
