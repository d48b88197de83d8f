from vmc.exact.sector_survey import SectorSurvey

SzSurvey = SectorSurvey
