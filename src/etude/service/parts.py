"""The service's parts, put together. Every route is given this."""

from pathlib import Path

from etude.dashboard.pages import Memory
from etude.sandbox.scratch import Scratch
from etude.service.accounts import Accounts
from etude.service.catalogue import Catalogue
from etude.service.config import ServiceConfig
from etude.service.home import Home
from etude.service.jobs.intake import Intake
from etude.service.jobs.queue import Queue
from etude.service.machine import Machine
from etude.service.models.fleet import Fleet
from etude.service.scheduler import Scheduler
from etude.service.store.database import Database
from etude.service.tinker.exports import Signer
from etude.service.tinker.futures import Futures
from etude.service.tinker.library import Library
from etude.service.tinker.training import Training


class Service:
    def __init__(self, data: Path, config: ServiceConfig) -> None:
        self.config, self.machine = config, Machine(config)
        self.home = home = Home(data.resolve(), Scratch("/tmp"))
        self.database = database = Database(home.path)
        self.accounts = accounts = Accounts(database)
        self.catalogue = catalogue = Catalogue(config.sources, database, home)
        self.scheduler = Scheduler(config, database, accounts, self.machine)
        self.intake = Intake(config, database, home, accounts, self.machine, catalogue)
        self.queue = Queue(self.intake, self.scheduler.wake)
        size = self.machine.usual._replace(gpus=min(len(self.machine.gpus), 1))
        self.fleet = fleet = Fleet(config, home, self.scheduler, size)
        self.library, self.futures = Library(database, home, catalogue), Futures(fleet)
        self.training = Training(self.library, fleet, self.futures, accounts, config.max_rank)
        self.signer = Signer()
        self.memory = Memory()
