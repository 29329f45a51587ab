"""The service's parts, put together. Every route is given this."""

from pathlib import Path

from etude.dashboard.pages import PageCache
from etude.service.accounts import Accounts
from etude.service.catalogue import Catalogue
from etude.service.config import ServiceConfig
from etude.service.data_dir import DataDir
from etude.service.jobs.admission import Admission
from etude.service.jobs.queue import Queue
from etude.service.machine import Machine
from etude.service.models.manager import ModelManager
from etude.service.scheduler import ServiceScheduler
from etude.service.store.database import Database
from etude.service.tinker.exports import Signer
from etude.service.tinker.futures import Futures
from etude.service.tinker.library import TinkerStore
from etude.service.tinker.training import Training
from etude.system.scratch import Scratch


class Service:
    def __init__(self, data: Path, config: ServiceConfig) -> None:
        self.config, self.machine = config, Machine(config)
        self.home = home = DataDir(data.resolve(), Scratch("/tmp"))
        self.database = database = Database(home.path)
        self.accounts = accounts = Accounts(database)
        self.catalogue = catalogue = Catalogue(config.sources, database, home)
        self.scheduler = ServiceScheduler(config, database, accounts, self.machine)
        self.intake = Admission(config, database, home, accounts, self.machine, catalogue)
        self.queue = Queue(self.intake, self.scheduler.wake)
        size = self.machine.usual._replace(gpus=min(len(self.machine.gpus), 1))
        self.fleet = fleet = ModelManager(config, home, self.scheduler, size)
        self.library, self.futures = TinkerStore(database, home, catalogue), Futures(fleet)
        self.training = Training(self.library, fleet, self.futures, accounts, config.max_rank)
        self.signer = Signer()
        self.memory = PageCache()
