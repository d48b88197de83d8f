with_default_sector_checked = lambda plan: plan
