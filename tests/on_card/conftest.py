from tests import card

collect_ignore_glob = [] if card.CAPABILITY else ["test_*.py"]
